"""BLIP-2, InstructBLIP and Pix2Struct with frames pooled before decoding, and chat models."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from reelvec.errors import ModelError
from reelvec.models._transformers import quietly, refuse_missing_weights

_GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": 30}
_Videos = list[list[Image.Image]]


def load_writer(
    source: str, revision: str | None, device: str, prompt: str
) -> Callable[[Sequence[Any]], list[str]]:
    where = {"revision": revision, "trust_remote_code": False}
    # bf16 and not fp16, in which T5 overflows.
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with quietly():
        network, report = transformers.AutoModelForImageTextToText.from_pretrained(
            source, dtype=dtype, weights_only=True, output_loading_info=True, **where
        )
        processor = transformers.AutoProcessor.from_pretrained(source, **where)
    refuse_missing_weights(report)
    network = network.eval().to(device)
    pooled = {"blip-2": _blip, "instructblip": _blip, "pix2struct": _pix2struct}
    way = pooled.get(network.config.model_type, _chat)
    if way is _chat and not getattr(processor, "chat_template", None):
        raise ModelError("it has no chat template, and is not BLIP-2, InstructBLIP or Pix2Struct")
    run = partial(way, network, processor, prompt)

    def write(videos: Sequence[Any]) -> list[str]:
        with quietly(), torch.inference_mode():
            tokens = run([list(map(Image.fromarray, video)) for video in videos])
        return [processor.tokenizer.decode(row, skip_special_tokens=True) for row in tokens]

    return write


def _blip(network: Any, processor: Any, prompt: str, videos: _Videos) -> Any:
    """Average each video's query tokens as they enter the language model."""
    frames = len(videos[0])
    processor.num_query_tokens = network.config.num_query_tokens
    pictures = [picture for video in videos for picture in video]
    inputs = processor(images=pictures, text=[prompt] * len(pictures), return_tensors="pt")
    inputs = inputs.to(network.device, network.dtype)
    for name in ("input_ids", "attention_mask"):
        inputs[name] = inputs[name][::frames]

    def pool(_: object, __: object, queries: torch.Tensor) -> Any:
        return queries.unflatten(0, (-1, frames)).mean(dim=1)

    with network.language_projection.register_forward_hook(pool):
        tokens = network.generate(**inputs, **_GREEDY)
    repeats_prompt = not network.language_model.config.is_encoder_decoder
    return tokens[:, inputs["input_ids"].shape[1] :] if repeats_prompt else tokens


def _pix2struct(network: Any, processor: Any, prompt: str, videos: _Videos) -> Any:
    """Average the encoder's states patch by patch. A frame's 2,048 patches are a batch's worth."""
    states, masks = [], []
    for video in videos:
        total = None
        for picture in video:
            if picture.size != video[0].size:  # or its patches would not line up
                picture = picture.resize(video[0].size)
            inputs = processor(images=picture, text=prompt, return_tensors="pt")
            inputs = inputs.to(network.device, network.dtype)
            state = network.encoder(inputs["flattened_patches"], inputs["attention_mask"])[
                0
            ].float()
            total = state if total is None else total + state
        assert total is not None
        states.append((total / len(video)).to(network.dtype))
        masks.append(inputs["attention_mask"])
    lead = inputs.get("decoder_input_ids")  # None for a model that reads its prompt as pixels
    tokens = network.generate(
        encoder_outputs=BaseModelOutput(torch.cat(states)),
        attention_mask=torch.cat(masks),
        **({} if lead is None else {"decoder_input_ids": lead.expand(len(videos), -1)}),
        **_GREEDY,
    )
    return tokens[:, 1 + (0 if lead is None else lead.shape[1]) :]


def _chat(network: Any, processor: Any, prompt: str, videos: _Videos) -> Any:
    if getattr(processor.image_processor, "do_image_splitting", False):  # 17 tiles for each frame
        processor.image_processor.do_image_splitting = False
    processor.tokenizer.padding_side = "left"
    content = [*({"type": "image"} for _ in videos[0]), {"type": "text", "text": prompt}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    first = processor.tokenizer.bos_token
    inputs = processor(
        images=videos,
        text=[text] * len(videos),
        padding=True,
        add_special_tokens=not (first and text.startswith(first)),
        return_tensors="pt",
    ).to(network.device, network.dtype)
    return network.generate(**inputs, **_GREEDY)[:, inputs["input_ids"].shape[1] :]
