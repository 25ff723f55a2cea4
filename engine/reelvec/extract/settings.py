"""The options of an extraction run, which are checked as soon as they are given."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from reelvec.errors import InputError

Strategy = Literal["per-image", "joint", "single"]
PromptName = Literal["strict", "simple"]
CheckName = Literal["strict", "loose", "off"]
ReaderName = Literal["auto", "vllm", "transformers", "openai", "anthropic"]
OCR = "ocr"  # the name that stands for the OCR reader in a list of models

_CHOICES = {"strategy": Strategy, "prompt": PromptName, "check": CheckName}
_RANGES = {
    "max_side": (224, 8000),
    "max_images": (1, 1500),
    "max_tokens": (1, 10**6),
    "follow_ups": (0, 10),
    "concurrency": (1, 1024),
    "retries": (0, 20),
    "token_cap": (1, 10**15),
    "limit": (1, 10**9),
}
_SECONDS_PER_DAY = 86400


@dataclass(frozen=True)
class Model:
    """A model that reads images: a chat model on a server or in this process, or OCR.

    Attributes:
        name: A hub id, a folder, a server's name for the model, or "ocr". It may be left empty if
            the server speaks OpenAI's API and has only one model.
        url: The server's address. Without one, the model runs in this process.
        reader: The backend: "openai" or "anthropic" for a server, and "vllm" or "transformers" in
            this process. "auto" takes Anthropic's API on Anthropic's host and OpenAI's on any
            other; in this process, it takes vLLM if that is installed and there is a GPU.
        api_key_env: The name of the environment variable that holds the server's key.
    """

    name: str = ""
    url: str | None = None
    reader: ReaderName = "auto"
    api_key_env: str | None = None


def is_chat(model: Model) -> bool:
    """Say whether a model is a chat model, and not OCR."""
    return model.name != OCR


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How `extract` reads products.

    Attributes:
        models: The models that read. With none, OCR reads. With several, a product gets the union
            of their values.
        strategy: "per-image" asks about each tile alone, "joint" sends a product's tiles together,
            and "single" makes a row of each image.
        prompt: "strict" allows only the schema's property names. "simple" has fewer rules, and
            allows any name.
        check: How OCR checks a model's numbers. "strict" holds one back if it is not on its page,
            or is clearly another property's or variant's. "loose" holds only the first kind, and
            "off" checks nothing.
        thinking: Whether the model may think before it answers. With None it does not in this
            process or on vLLM's server, and any other server decides.
        constrain: Whether answers are forced to follow a JSON schema.
        tile: Whether a tall image is cut into tiles. Otherwise it is shrunk to `max_side`.
        identify: Whether the first chat model names the product before it is read.
        filter_images: Whether the first chat model drops tiles that say nothing about the product.
        auditor: A chat model that checks each value. What it rejects is held back.
        known: A gold file, whose values replace those that are read.
        max_side: The longest side of an image that is sent, in pixels. The default is Anthropic's
            limit in a request of over 20 images.
        max_images: The most images in one request.
        max_tokens: The most tokens in one answer.
        follow_ups: How often a question whose answer is cut off is halved, and how often it is then
            continued.
        concurrency: How many requests are open at once, for each server or local model. A rate
            limit lowers it for a while.
        timeout_seconds: How long a server may stall before a request is given up.
        retries: How often a request is sent again after a passing failure.
        token_cap: The most tokens that the run may spend, input and output together.
        limit: Read only this many products, from the start of the list.
        retry_failed: Whether questions with a cached refusal or unusable answer are asked again.
        cache: The folder for replies and OCR. The default is OUT.jsonl.cache, beside the output.
        vllm_args: Further keyword arguments for `vllm.LLM`.
        encoding: The encoding of the `known` file.
    """

    models: Sequence[Model] = ()
    strategy: Strategy = "per-image"
    prompt: PromptName = "strict"
    check: CheckName = "strict"
    thinking: bool | None = None
    constrain: bool = True
    tile: bool = True
    identify: bool = False
    filter_images: bool = False
    auditor: Model | None = None
    known: str | os.PathLike[str] | None = None
    max_side: int = 2000
    max_images: int = 32
    max_tokens: int = 8192
    follow_ups: int = 4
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
        self._check_values()
        self._check_models()

    def _check_values(self) -> None:
        for name, literal in _CHOICES.items():
            value = getattr(self, name)
            choices = get_args(literal)
            if value not in choices:
                raise InputError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InputError(f"{name.replace('_', ' ')} must be {low} to {high:,}, not {value}")
        if not 0 < self.timeout_seconds <= _SECONDS_PER_DAY:
            raise InputError(
                f"the timeout must be above 0 and at most a day, not {self.timeout_seconds}"
            )

    def _check_models(self) -> None:
        if (self.identify or self.filter_images) and not any(map(is_chat, self.models)):
            raise InputError("identifying products and filtering images need a model: name one")
        if self.auditor and not is_chat(self.auditor):
            raise InputError("the auditor must be a chat model; OCR checks the values already")
        chats = chat_models(self)
        if self.vllm_args and all(model.url for model in chats):
            raise InputError("--vllm-args is for a model that runs in this process: name one")
        if not chats and any(model.url or model.reader != "auto" for model in self.models):
            raise InputError("OCR takes no --url and no --reader: name a chat model for them")


def chat_models(settings: Settings) -> list[Model]:
    """Return each chat model of a run once: the readers, and then the auditor."""
    models = dict.fromkeys([*settings.models, settings.auditor])
    return [model for model in models if model and is_chat(model)]


def images_per_request(settings: Settings) -> int:
    return settings.max_images if settings.strategy == "joint" else 1
