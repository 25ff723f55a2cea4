"""What an extraction run is asked to do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from reelvec.errors import InputError

Strategy = Literal["per-image", "joint", "single"]
PromptName = Literal["strict", "simple"]
CheckName = Literal["strict", "loose", "off"]
ReaderName = Literal["auto", "vllm", "transformers", "openai", "anthropic"]
OCR = "ocr"


@dataclass(frozen=True)
class Model:
    """With a `url` the model is on that server, and `name` may be left for the server to give.

    `api_key_env` names the environment variable that holds the server's key.
    """

    name: str = ""
    url: str | None = None
    reader: ReaderName = "auto"
    api_key_env: str | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With no `models`, OCR reads. With several, a product gets the union of their values."""

    models: Sequence[Model] = ()
    strategy: Strategy = "per-image"
    prompt: PromptName = "strict"
    check: CheckName = "strict"
    thinking: bool | None = None  # None leaves it to the model
    constrain: bool = True
    tile: bool = True
    identify: bool = False
    filter_images: bool = False
    auditor: Model | None = None
    known: str | os.PathLike[str] | None = None
    max_side: int = 2000  # pixels; Anthropic's limit in a request of over 20 images
    max_images: int = 32  # in one request
    max_tokens: int = 8192  # of one answer
    follow_ups: int = 4  # how often a cut-off question is halved, and then continued
    concurrency: int = 64
    timeout_seconds: float = 600
    retries: int = 4
    token_cap: int | None = None
    limit: int | None = None
    retry_failed: bool = False
    cache: str | os.PathLike[str] | None = None
    vllm_args: Mapping[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        if isinstance(self.models, Model):
            object.__setattr__(self, "models", [self.models])
        for name, kind in (("strategy", Strategy), ("prompt", PromptName), ("check", CheckName)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(
                    f"unknown {name} {value!r}: choose from {', '.join(get_args(kind))}"
                )
        ranges = {"max_side": (224, 8000), "max_images": (1, 1500), "max_tokens": (1, 10**6)}
        ranges |= {"follow_ups": (0, 10), "concurrency": (1, 1024), "retries": (0, 20)}
        ranges |= {"token_cap": (1, 10**15), "limit": (1, 10**9)}
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"{name.replace('_', ' ')} must be {low} to {high:,}, not {value}")
        if not 0 < self.timeout_seconds <= 86400:
            raise InputError(
                f"the timeout must be above 0 and at most a day, not {self.timeout_seconds}"
            )
        if (self.identify or self.filter_images) and not any(map(is_chat, self.models)):
            raise InputError("identifying products and filtering images need a model: name one")
        if self.auditor and not is_chat(self.auditor):
            raise InputError("the auditor must be a chat model; OCR checks the values already")
        chats = list(filter(is_chat, filter(None, (*self.models, self.auditor))))
        if self.vllm_args and all(model.url for model in chats):
            raise InputError("--vllm-args is for a model that runs in this process: name one")
        if not chats and any(model.url or model.reader != "auto" for model in self.models):
            raise InputError("OCR takes no --url and no --reader: name a chat model for them")


def is_chat(model: Model) -> bool:
    return model.name != OCR
