"""The loader of CLIP and SigLIP checkpoints that have the layout of the transformers library.

It also holds the safeguards that every other use of that library shares: no repository's code is
run, and no missing weight is made up.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from torch.nn.functional import linear

from reelvec.errors import ModelError
from reelvec.media.preprocess import Preprocess
from reelvec.models.card import LOWER_CASE, TextFormat
from reelvec.models.towers import CausalLayer, CausalParts, Checkpoint

# In the order in which transformers prefers them.
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")


def load_repository(location: str, folder: Path, revision: str | None) -> Checkpoint:
    """Load `location`, a hub id or a folder, whose files are or will be in `folder`."""
    network = load_network(transformers.AutoModel, location, revision, torch.float32)
    processor = load_pretrained(transformers.AutoImageProcessor, location, revision)
    tokenizer = load_pretrained(transformers.AutoTokenizer, location, revision)
    # transformers makes up an empty vocabulary for a checkpoint that lacks one.
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise ModelError(f"it has no tokenizer: none of {', '.join(_VOCABULARIES)} is there")

    config = network.config
    tokenizer.padding_side = "right"  # as both families were trained; Gemma's default is left
    text_format = _text_format(tokenizer, config.text_config.max_position_embeddings)
    if text_format.kind == "siglip":
        tokenizer_data = tokenizer.sp_model.serialized_model_proto()
    else:
        tokenizer_data = tokenizer_json(tokenizer)
    return Checkpoint(
        network=network,
        encode_image=_encode_image,
        encode_text=_encode_text,
        causal_parts=_causal_parts if config.model_type == "clip" else None,
        weight_files=_weight_files(folder),
        architecture={
            "image": _tower_settings(config.vision_config),
            "text": _tower_settings(config.text_config),
        },
        revision=revision,
        preprocess=_describe_preprocess(processor),
        original_preprocess=partial(_run_processor, processor),
        text=text_format,
        tokenizer_data=tokenizer_data,
        original_tokenize=partial(_run_tokenizer, tokenizer, text_format),
    )


def load_pretrained(
    auto_class: Any, location: str, revision: str | None = None, **options: Any
) -> Any:
    """Call `from_pretrained` in silence. It raises for a repository that needs its own code."""
    with quietly():
        return auto_class.from_pretrained(
            location, revision=revision, trust_remote_code=False, **options
        )


def load_network(auto_class: Any, location: str, revision: str | None, dtype: torch.dtype) -> Any:
    """Load a network in eval mode. Refuse missing tower weights, which would be made up."""
    network, report = load_pretrained(
        auto_class, location, revision, dtype=dtype, weights_only=True, output_loading_info=True
    )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("logit_"))
    if missing:
        raise ModelError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    return network.eval()


def tokenizer_json(tokenizer: Any) -> bytes:
    """Serialise a tokenizer as it was built, which may differ from the file that it came with.

    Return b"" for one that does not run on the `tokenizers` library.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str().encode() if backend else b""


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off the warnings and progress bars of transformers for a while."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def _encode_image(network: Any, pixels: torch.Tensor) -> Any:
    return network.get_image_features(pixel_values=pixels).pooler_output


def _encode_text(network: Any, ids: torch.Tensor) -> Any:
    # No attention mask: SigLIP was trained without one, and CLIP never looks ahead.
    return network.get_text_features(input_ids=ids).pooler_output


def _weight_files(folder: Path) -> list[Path]:
    matches = (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)
    return next(files for files in matches if files)


def _tower_settings(config: Any) -> list[object]:
    return [config.hidden_act, config.num_attention_heads, config.layer_norm_eps]


def _describe_preprocess(processor: Any) -> Preprocess:
    short_edge = processor.size.get("shortest_edge")
    size = processor.crop_size if short_edge else processor.size
    return Preprocess(
        height=size["height"],
        width=size["width"],
        short_edge=short_edge,
        round_crop=False,
        resample=Resampling(processor.resample).name.lower(),
        mean=tuple(processor.image_mean) if processor.do_normalize else (0.0, 0.0, 0.0),
        std=tuple(processor.image_std) if processor.do_normalize else (1.0, 1.0, 1.0),
    )


def _run_processor(processor: Any, picture: Image) -> Any:
    return processor(picture, return_tensors="pt").pixel_values[0]


def _text_format(tokenizer: Any, length: int) -> TextFormat:
    return TextFormat(
        kind="siglip" if isinstance(tokenizer, transformers.SiglipTokenizer) else "tokenizers",
        length=length,
        pad_id=tokenizer.pad_token_id,
        clean=LOWER_CASE if _needs_lowering(tokenizer) else None,
    )


def _needs_lowering(tokenizer: Any) -> bool:
    """Say whether the model was trained on lower case, and its tokenizer leaves capitals alone.

    That is so for SigLIP2, which has Gemma's tokenizer. A fine-tuned copy may lack the setting.
    """
    is_siglip2 = isinstance(tokenizer, transformers.GemmaTokenizer)
    wants_lower_case = tokenizer.init_kwargs.get("do_lower_case", is_siglip2)
    return bool(wants_lower_case) and tokenizer.encode("A") != tokenizer.encode("a")


def _run_tokenizer(
    tokenizer: Any, text_format: TextFormat, texts: Sequence[str]
) -> NDArray[np.int64]:
    cleaned = [text.lower() if text_format.clean else text for text in texts]
    tokens = tokenizer(
        cleaned, padding="max_length", truncation=True, max_length=text_format.length
    )
    return np.array(tokens.input_ids, np.int64)


def _causal_parts(network: Any) -> CausalParts:
    tower = network.text_model
    return CausalParts(
        tokens=tower.embeddings.token_embedding.weight,
        positions=tower.embeddings.position_embedding.weight,
        layers=[_causal_layer(block) for block in tower.encoder.layers],
        head=torch.nn.Sequential(tower.final_layer_norm, network.text_projection),
    )


def _causal_layer(block: Any) -> CausalLayer:
    attention = block.self_attn
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    return CausalLayer(
        norm=block.layer_norm1,
        qkv=partial(linear, weight=weight, bias=bias),
        out=attention.out_proj,
        feed_forward=torch.nn.Sequential(block.layer_norm2, block.mlp),
        heads=attention.num_heads,
    )
