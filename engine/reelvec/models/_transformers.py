"""CLIP and SigLIP checkpoints in the transformers layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Resampling

from reelvec.errors import ModelError
from reelvec.media.preprocess import Preprocess
from reelvec.models.card import LOWER_CASE, TextFormat
from reelvec.models.towers import Checkpoint, from_transformers

_WEIGHTS = ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")


def load(source: str, folder: Path, revision: str | None) -> Checkpoint:
    """Load `source`, a hub id or a folder, whose files are or will be in `folder`."""
    where = {"revision": revision, "trust_remote_code": False}
    with quietly():
        network, report = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, weights_only=True, output_loading_info=True, **where
        )
        processor = transformers.AutoImageProcessor.from_pretrained(source, **where)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
    refuse_missing_weights(report)
    # transformers makes up an empty vocabulary for a checkpoint that lacks one.
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise ModelError(f"it has no tokenizer: none of {', '.join(_VOCABULARIES)} is there")

    config = network.config
    length = config.text_config.max_position_embeddings
    siglip = isinstance(tokenizer, transformers.SiglipTokenizer)
    padding = {"padding": "max_length", "truncation": True, "max_length": length}
    tokenizer.padding_side = "right"  # as both families were trained; Gemma's default is left
    clean = LOWER_CASE if _needs_lowering(tokenizer) else None

    def tokenize(texts: Sequence[str]) -> NDArray[np.int64]:
        cleaned = [text.lower() if clean else text for text in texts]
        return np.array(tokenizer(cleaned, **padding).input_ids, np.int64)

    return Checkpoint(
        network=network.eval(),
        encode_image=lambda model, x: model.get_image_features(pixel_values=x).pooler_output,
        # No attention mask: SigLIP was trained without one, and CLIP never looks ahead.
        encode_text=lambda model, ids: model.get_text_features(input_ids=ids).pooler_output,
        causal_parts=from_transformers if config.model_type == "clip" else None,
        weight_files=next(found for name in _WEIGHTS if (found := sorted(folder.glob(name)))),
        architecture={
            name: [tower.hidden_act, tower.num_attention_heads, tower.layer_norm_eps]
            for name, tower in (("image", config.vision_config), ("text", config.text_config))
        },
        revision=revision,
        preprocess=_preprocess(processor),
        library_preprocess=lambda picture: processor(picture, return_tensors="pt").pixel_values[0],
        text=TextFormat(
            "siglip" if siglip else "tokenizers", length, tokenizer.pad_token_id, clean
        ),
        tokenizer_data=(
            tokenizer.sp_model.serialized_model_proto() if siglip else tokenizer_json(tokenizer)
        ),
        library_tokenize=tokenize,
    )


def _needs_lowering(tokenizer: Any) -> bool:
    """Say whether the model was trained on lower case, and its tokenizer leaves capitals alone.

    That is so for SigLIP2, which has Gemma's tokenizer. A fine-tuned copy may lack the setting.
    """
    is_siglip2 = isinstance(tokenizer, transformers.GemmaTokenizer)
    wants_lower_case = tokenizer.init_kwargs.get("do_lower_case", is_siglip2)
    return bool(wants_lower_case) and tokenizer.encode("A") != tokenizer.encode("a")


def refuse_missing_weights(report: dict[str, Any]) -> None:
    """transformers makes up random ones."""
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("logit_")):
        raise ModelError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")


def tokenizer_json(tokenizer: Any) -> bytes:
    """Serialise the tokenizer as it was built, which may differ from the file that it came with."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str().encode() if backend else b""


def refuse_custom_code(tokenizer: str | None, text_tower: str | None) -> None:
    """Raise if either needs a repository's own code. Left to itself, open_clip would prompt."""
    with quietly():
        if tokenizer:
            transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        if text_tower:
            transformers.AutoConfig.from_pretrained(text_tower, trust_remote_code=False)


def _preprocess(processor: Any) -> Preprocess:
    short_edge = processor.size.get("shortest_edge")
    size = processor.crop_size if short_edge else processor.size
    return Preprocess(
        height=size["height"],
        width=size["width"],
        short_edge=short_edge,
        round_crop=False,
        resample=Resampling(processor.resample).name.lower(),
        mean=tuple(processor.image_mean) if processor.do_normalize else (0.0,) * 3,
        std=tuple(processor.image_std) if processor.do_normalize else (1.0,) * 3,
    )


@contextmanager
def quietly() -> Iterator[None]:
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
