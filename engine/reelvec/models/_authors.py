"""The checkpoint files that the authors of ALIP, SLIP and LaCLIP released, built in open_clip.

A file says nothing of its activation or its preprocessing: those follow from its layout.
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reelvec.errors import ModelError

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
