"""CLIP and SigLIP checkpoints in the open_clip layout."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import open_clip
import tokenizers
import torch
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from safetensors.torch import load_file, save_file

from reelvec.errors import ModelError
from reelvec.media.preprocess import Preprocess
from reelvec.models._transformers import refuse_custom_code, tokenizer_json
from reelvec.models.card import TextFormat
from reelvec.models.towers import Checkpoint, from_open_clip

_WEIGHTS = ("open_clip_*.safetensors", "open_clip_*.bin", "*.safetensors", "*.bin", "*.pt*")


def load_tag(name: str) -> Checkpoint:
    """Load ARCH/TAG from open_clip's own list."""
    architecture, _, tag = name.partition("/")
    release = open_clip.get_pretrained_cfg(architecture, tag)
    if not release:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise ModelError(f"open_clip has no such tag; those of {architecture} are: {tags}")
    config = open_clip.get_model_config(architecture)
    # open_clip only warns when a tag's activation is not the architecture's.
    config["quick_gelu"] = bool(release.get("quick_gelu") or config.get("quick_gelu"))
    return _load(architecture, config, Path(download_pretrained(release)), tag=tag)


def load_repository(source: str, folder: Path) -> Checkpoint:
    """Load `source`, a hub id or a folder, whose open_clip_config.json is in `folder`."""
    config = json.loads((folder / "open_clip_config.json").read_bytes())["model_cfg"]
    if source != str(folder):
        return _load(f"hf-hub:{source}", config, Path(download_pretrained_from_hf(source)))
    weights = next((file for name in _WEIGHTS for file in sorted(folder.glob(name))), None)
    if weights is None:
        raise ModelError("the folder has no weights, such as open_clip_model.safetensors")
    return _load(f"local-dir:{folder}", config, weights, tokenizer_folder=source)


def _load(
    name: str,
    config: dict[str, Any],
    weights: Path,
    tag: str | None = None,
    tokenizer_folder: str | None = None,
) -> Checkpoint:
    vision, text = config["vision_cfg"], config["text_cfg"]
    tokenizer_name = text.get("hf_tokenizer_name")
    refuse_custom_code(
        tokenizer_name and (tokenizer_folder or tokenizer_name), text.get("hf_model_name")
    )
    quick_gelu = bool(config.get("quick_gelu"))
    network = open_clip.create_model(
        name, tag, load_weights=False, pretrained_text=False, force_quick_gelu=quick_gelu
    )
    open_clip.load_checkpoint(network, str(weights), strict=True, weights_only=True)
    pixels = PreprocessCfg(**open_clip.get_model_preprocess_cfg(network))
    tokenizer = open_clip.get_tokenizer(name)

    length, clean = tokenizer.context_length, text.get("tokenizer_kwargs", {}).get("clean")
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        form, data = TextFormat("tokenizers", length, 0, clean or "lower"), _bpe_json(tokenizer)
    else:
        pad_id = getattr(tokenizer, "pad_token_id", None) or 0
        form = TextFormat("tokenizers", length, pad_id, clean or "whitespace")
        data = tokenizer_json(getattr(tokenizer, "tokenizer", None))
    return Checkpoint(
        network=network.eval(),
        encode_image=lambda model, x: model.encode_image(x, normalize=False),
        encode_text=lambda model, ids: model.encode_text(ids, normalize=False),
        causal_parts=None if text.get("no_causal_mask") else from_open_clip,
        weight_files=[weights],
        architecture={
            "quick_gelu": quick_gelu,
            "image": [vision.get("timm_model_name"), vision.get("head_width", 64)],
            "text": [text.get("heads", 8), text.get("no_causal_mask", False)],
        },
        revision=None,
        preprocess=_preprocess(pixels),
        library_preprocess=image_transform_v2(pixels, is_train=False),
        text=form,
        tokenizer_data=data,
        library_tokenize=lambda texts: tokenizer(list(texts)).numpy(),
    )


def _preprocess(config: Any) -> Preprocess:
    _, height, width = config.input_size
    return Preprocess(
        height=height,
        width=width,
        short_edge=None if config.resize_mode == "squash" else min(height, width),
        round_crop=True,
        resample="bilinear" if config.interpolation == "bilinear" else "bicubic",
        mean=tuple(config.mean),
        std=tuple(config.std),
    )


def _bpe_json(simple: Any) -> bytes:
    """Rebuild open_clip's pure-Python BPE in the `tokenizers` library."""
    copy = tokenizers.Tokenizer(
        tokenizers.models.BPE(simple.encoder, list(simple.bpe_ranks), end_of_word_suffix="</w>")
    )
    words = tokenizers.Regex(f"(?i){simple.pat.pattern}")
    copy.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(words, behavior="removed", invert=True),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    start, end = simple.sot_token_id, simple.eot_token_id
    copy.add_special_tokens([simple.decoder[start], simple.decoder[end]])
    copy.post_processor = tokenizers.processors.TemplateProcessing(
        single="[START] $A [END]", special_tokens=[("[START]", start), ("[END]", end)]
    )
    return str(copy.to_str()).encode()


# MERGED: The checkpoint files that the authors of ALIP, SLIP and LaCLIP released.
# MERGED:
# MERGED: A file says nothing of its activation or its preprocessing: those follow from its layout.
# MERGED:

Weights = dict[str, torch.Tensor]
_HEAD_WIDTH = 64
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def convert(family: str, file: Path, folder: Path) -> None:
    """Write the file's model into `folder`, in open_clip's layout."""
    weights = _read(file)
    try:
        if "visual.conv1.weight" in weights and family != "slip":
            config, pixels = _openai_layout(family, weights), {}
        elif family in ("slip", "laclip"):
            config, pixels = _slip_layout(weights), _IMAGENET | {"interpolation": "bilinear"}
            weights = _renamed(weights)
        else:
            raise KeyError("visual.conv1.weight")
    except KeyError as error:
        raise ModelError(f"it is not a ViT checkpoint of {family}: it has no {error}") from None
    save_file({k: v.float().contiguous() for k, v in weights.items()}, folder / "model.safetensors")
    text = json.dumps({"model_cfg": config, "preprocess_cfg": pixels})
    (folder / "open_clip_config.json").write_text(text, encoding="utf-8")


def _read(file: Path) -> Weights:
    if file.suffix == ".safetensors":
        state = load_file(file)
    else:
        with torch.serialization.safe_globals([argparse.Namespace]):  # SLIP saves its arguments
            state = torch.load(file, map_location="cpu", weights_only=True)
    return {key.removeprefix("module."): v for key, v in state.get("state_dict", state).items()}


def _openai_layout(family: str, weights: Weights) -> dict[str, Any]:
    width, _, patch, _ = weights["visual.conv1.weight"].shape
    grid = math.isqrt(len(weights["visual.positional_embedding"]) - 1)
    vision = {"image_size": grid * patch, "patch_size": patch, "width": width}
    vision |= {"layers": _depth(weights, "visual.transformer.resblocks")}
    # Of LaCLIP's LAION models only ViT-L/14 was trained with QuickGELU.
    quick_gelu = family == "clip" or (family == "laclip" and patch == 14)
    return _with_text(weights, vision, quick_gelu)


def _slip_layout(weights: Weights) -> dict[str, Any]:
    """timm's ViT with plain GELU, beside a text tower with QuickGELU."""
    width, _, patch, _ = weights["visual.patch_embed.proj.weight"].shape
    size = math.isqrt(weights["visual.pos_embed"].shape[1] - 1) * patch
    trunk = {"img_size": size, "patch_size": patch, "embed_dim": width}
    trunk |= {"depth": _depth(weights, "visual.blocks")}
    trunk |= {"num_heads": 12 if width == 384 else width // _HEAD_WIDTH}  # SLIP's own ViT-S
    trunk |= {"qk_norm": "visual.blocks.0.attn.q_norm.weight" in weights}
    vision = {"image_size": size, "timm_model_name": "vit_base_patch16_224"}
    vision |= {"timm_pool": "token", "timm_proj": "linear", "timm_model_kwargs": trunk}
    return _with_text(weights, vision, quick_gelu=True)


def _with_text(weights: Weights, vision: dict[str, Any], quick_gelu: bool) -> dict[str, Any]:
    vocabulary, width = weights["token_embedding.weight"].shape
    text = {"context_length": len(weights["positional_embedding"]), "vocab_size": vocabulary}
    text |= {"width": width, "heads": width // _HEAD_WIDTH}
    text |= {"layers": _depth(weights, "transformer.resblocks")}
    config = {"embed_dim": weights["text_projection"].shape[1], "quick_gelu": quick_gelu}
    return config | {"vision_cfg": vision, "text_cfg": text}


def _renamed(weights: Weights) -> Weights:
    kept = {
        re.sub(r"^visual\.", "visual.trunk.", key): value
        for key, value in weights.items()
        if not key.startswith(("image_mlp.", "image_projection"))  # the first is for training
    }
    return kept | {"visual.head.proj.weight": weights["image_projection"].T}


def _depth(weights: Weights, blocks: str) -> int:
    return len(
        {key[len(blocks) :].split(".")[1] for key in weights if key.startswith(f"{blocks}.")}
    )
