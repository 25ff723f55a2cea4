"""Open a model with the backend that was named, or with the one that fits."""

import threading
from importlib.util import find_spec
from typing import get_args

from reelvec.errors import InputError, ModelError
from reelvec.extract.chat.base import Chat
from reelvec.extract.chat.local import LocalChat, Runner
from reelvec.extract.chat.server import ANTHROPIC_HOST, parse_url
from reelvec.extract.settings import Model, ReaderName, Settings, is_chat
from reelvec.models.names import canonical_name, checkpoint_file, is_open_clip_tag


async def open_chat(model: Model, settings: Settings) -> Chat:
    if model.reader not in get_args(ReaderName):
        raise InputError(f"unknown reader {model.reader!r}: choose from {get_args(ReaderName)}")
    if not model.url:
        if model.reader in ("openai", "anthropic") or model.api_key_env:
            raise InputError("name the server with --url")
        return _open_local(model, settings)
    if model.reader in ("vllm", "transformers"):
        raise InputError(f"--reader {model.reader} runs in this process; leave it out with --url")
    is_anthropic = parse_url(model.url).host == ANTHROPIC_HOST
    if model.reader == "anthropic" or (model.reader == "auto" and is_anthropic):
        from reelvec.extract.chat._anthropic import AnthropicChat

        return AnthropicChat(model, settings)
    from reelvec.extract.chat._openai import OpenAiChat

    chat = OpenAiChat(model, settings)
    if not model.name:
        await chat.find_model()
    return chat


def _open_local(model: Model, settings: Settings) -> Chat:
    try:
        name = canonical_name(model.name)
    except ModelError as error:
        ways = "give a chat model's hub id or folder, or its server with --url"
        raise ModelError(f"unknown model {model.name!r}: {ways}") from error
    if checkpoint_file(name) or is_open_clip_tag(name):
        way = "name a chat model that takes images"
        raise ModelError(f"{model.name!r} is a dual encoder, which writes no text: {way}")
    has_vllm = find_spec("vllm") is not None
    if model.reader == "vllm" and not has_vllm:
        raise ModelError("vLLM is not installed: install reelvec[vllm], or use --url")
    use_vllm = model.reader == "vllm" or (model.reader == "auto" and has_vllm and _has_gpu())
    if settings.vllm_args and not use_vllm:
        cause = "transformers would run this model"
        raise InputError(f"--vllm-args is for vLLM, and {cause}: name --reader vllm")
    others = [*settings.models, *filter(None, [settings.auditor])]
    neighbours = len({model, *(other for other in others if is_chat(other) and not other.url)})

    def load(closing: threading.Event) -> Runner:
        if use_vllm:
            from reelvec.extract.chat._vllm import VllmRunner

            return VllmRunner(name, settings, neighbours)
        from reelvec.extract.chat._transformers import TransformersRunner

        return TransformersRunner(name, settings, closing)

    return LocalChat(name, "vllm" if use_vllm else "transformers", load)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0
