"""The loader of CLIP and SigLIP checkpoints through the open_clip library.

It takes a tag of open_clip's own list, a repository with an open_clip_config.json, or one of the
bare files that the authors of ALIP, SLIP and LaCLIP released. Such a file says nothing of its
architecture, activation or preprocessing, so those are worked out from the names and shapes of its
weights, and it is then saved and loaded as a repository.
"""

import argparse
import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import tokenizers
import torch
import transformers
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear

from reelvec.errors import ModelError
from reelvec.media.preprocess import Preprocess
from reelvec.models._transformers import load_pretrained, tokenizer_json
from reelvec.models.card import TextFormat
from reelvec.models.towers import CausalLayer, CausalParts, Checkpoint

_Weights = dict[str, torch.Tensor]
_Config = dict[str, Any]

_CONFIG_FILE = "open_clip_config.json"
_WEIGHT_FILES = ("open_clip_*.safetensors", "open_clip_*.bin", "*.safetensors", "*.bin", "*.pt*")
_HEAD_WIDTH = 64
_SLIP_PREPROCESS = {
    "mean": [0.485, 0.456, 0.406],  # ImageNet's
    "std": [0.229, 0.224, 0.225],
    "interpolation": "bilinear",
}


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


def load_repository(location: str, folder: Path) -> Checkpoint:
    """Load `location`, a hub id or a folder, whose open_clip_config.json is in `folder`."""
    config = json.loads((folder / _CONFIG_FILE).read_bytes())["model_cfg"]
    is_on_hub = location != str(folder)
    if is_on_hub:
        return _load(f"hf-hub:{location}", config, Path(download_pretrained_from_hf(location)))
    for pattern in _WEIGHT_FILES:
        if files := sorted(folder.glob(pattern)):
            return _load(f"local-dir:{folder}", config, files[0], tokenizer_folder=location)
    raise ModelError("the folder has no weights, such as open_clip_model.safetensors")


def load_authors_file(family: str, file: Path, scratch: Path) -> Checkpoint:
    """Load a bare checkpoint file, by way of a repository that is written into `scratch`."""
    _save_as_repository(family, file, scratch)
    return load_repository(str(scratch), scratch)


def _load(
    name: str,
    config: _Config,
    weight_file: Path,
    tag: str | None = None,
    tokenizer_folder: str | None = None,
) -> Checkpoint:
    """Load the model that open_clip knows as `name`."""
    vision_config = config["vision_cfg"]
    text_config = config["text_cfg"]
    _refuse_custom_code(text_config, tokenizer_folder)
    quick_gelu = bool(config.get("quick_gelu"))
    network = open_clip.create_model(
        name, tag, load_weights=False, pretrained_text=False, force_quick_gelu=quick_gelu
    )
    open_clip.load_checkpoint(network, str(weight_file), strict=True, weights_only=True)
    preprocess_config = PreprocessCfg(**open_clip.get_model_preprocess_cfg(network))
    tokenizer = open_clip.get_tokenizer(name)
    text_format, tokenizer_data = _describe_tokenizer(tokenizer, text_config)
    no_causal_mask = text_config.get("no_causal_mask", False)
    return Checkpoint(
        network=network.eval(),
        encode_image=lambda model, pixels: model.encode_image(pixels, normalize=False),
        encode_text=lambda model, ids: model.encode_text(ids, normalize=False),
        causal_parts=None if no_causal_mask else _causal_parts,
        weight_files=[weight_file],
        architecture={
            "quick_gelu": quick_gelu,
            "image": [vision_config.get("timm_model_name"), vision_config.get("head_width", 64)],
            "text": [text_config.get("heads", 8), no_causal_mask],
        },
        revision=None,
        preprocess=_describe_preprocess(preprocess_config),
        original_preprocess=image_transform_v2(preprocess_config, is_train=False),
        text=text_format,
        tokenizer_data=tokenizer_data,
        original_tokenize=lambda texts: tokenizer(list(texts)).numpy(),
    )


def _refuse_custom_code(text_config: _Config, tokenizer_folder: str | None) -> None:
    """Raise if the tokenizer or text tower needs a repository's code. open_clip would prompt."""
    if tokenizer_name := text_config.get("hf_tokenizer_name"):
        load_pretrained(transformers.AutoTokenizer, tokenizer_folder or tokenizer_name)
    if tower_name := text_config.get("hf_model_name"):
        load_pretrained(transformers.AutoConfig, tower_name)


def _describe_preprocess(config: Any) -> Preprocess:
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


def _describe_tokenizer(tokenizer: Any, text_config: _Config) -> tuple[TextFormat, bytes]:
    """Return a tokenizer's format, and the tokenizer.json of its copy."""
    length = tokenizer.context_length
    cleaner = text_config.get("tokenizer_kwargs", {}).get("clean")
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        return TextFormat("tokenizers", length, 0, cleaner or "lower"), _bpe_json(tokenizer)
    pad_id = getattr(tokenizer, "pad_token_id", None) or 0
    data = tokenizer_json(getattr(tokenizer, "tokenizer", None))
    return TextFormat("tokenizers", length, pad_id, cleaner or "whitespace"), data


def _bpe_json(original: Any) -> bytes:
    """Rebuild open_clip's pure-Python BPE in the `tokenizers` library, and serialise it."""
    merges = list(original.bpe_ranks)
    bpe = tokenizers.models.BPE(original.encoder, merges, end_of_word_suffix="</w>")
    copy = tokenizers.Tokenizer(bpe)
    words = tokenizers.Regex(f"(?i){original.pat.pattern}")
    copy.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(words, behavior="removed", invert=True),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    start_id = original.sot_token_id
    end_id = original.eot_token_id
    copy.add_special_tokens([original.decoder[start_id], original.decoder[end_id]])
    copy.post_processor = tokenizers.processors.TemplateProcessing(
        single="[START] $A [END]", special_tokens=[("[START]", start_id), ("[END]", end_id)]
    )
    return str(copy.to_str()).encode()


def _causal_parts(network: Any) -> CausalParts:
    tower = getattr(network, "text", network)
    return CausalParts(
        tokens=tower.token_embedding.weight,
        positions=tower.positional_embedding,
        layers=[_causal_layer(block) for block in tower.transformer.resblocks],
        head=lambda states: tower.ln_final(states) @ tower.text_projection,
    )


def _causal_layer(block: Any) -> CausalLayer:
    attention = block.attn
    return CausalLayer(
        norm=block.ln_1,
        qkv=partial(linear, weight=attention.in_proj_weight, bias=attention.in_proj_bias),
        out=attention.out_proj,
        feed_forward=torch.nn.Sequential(block.ln_2, block.mlp),
        heads=attention.num_heads,
    )


def _save_as_repository(family: str, file: Path, folder: Path) -> None:
    """Write the model of an authors' file into `folder`, in open_clip's layout."""
    weights = _read_state_dict(file)
    try:
        if "visual.conv1.weight" in weights and family != "slip":
            config = {"model_cfg": _openai_config(family, weights), "preprocess_cfg": {}}
        elif family in ("slip", "laclip"):
            config = {"model_cfg": _slip_config(weights), "preprocess_cfg": _SLIP_PREPROCESS}
            weights = _rename_slip_weights(weights)
        else:
            raise KeyError("visual.conv1.weight")
    except KeyError as error:
        raise ModelError(f"it is not a ViT checkpoint of {family}: it has no {error}") from None
    in_fp32 = {name: weight.float().contiguous() for name, weight in weights.items()}
    save_file(in_fp32, folder / "model.safetensors")
    (folder / _CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")


def _read_state_dict(file: Path) -> _Weights:
    if file.suffix == ".safetensors":
        saved = load_file(file)
    else:
        with torch.serialization.safe_globals([argparse.Namespace]):  # SLIP saves its arguments
            saved = torch.load(file, map_location="cpu", weights_only=True)
    weights = saved.get("state_dict", saved)
    return {name.removeprefix("module."): weight for name, weight in weights.items()}


def _openai_config(family: str, weights: _Weights) -> _Config:
    """Work out the configuration of a checkpoint whose weights are named as OpenAI's CLIP's are."""
    width, _, patch_size, _ = weights["visual.conv1.weight"].shape
    patches_across = math.isqrt(len(weights["visual.positional_embedding"]) - 1)
    vision_config = {
        "image_size": patches_across * patch_size,
        "patch_size": patch_size,
        "width": width,
        "layers": _count_layers(weights, "visual.transformer.resblocks."),
    }
    # Of LaCLIP's LAION models only ViT-L/14 was trained with QuickGELU.
    quick_gelu = family == "clip" or (family == "laclip" and patch_size == 14)
    return _model_config(weights, vision_config, quick_gelu)


def _slip_config(weights: _Weights) -> _Config:
    """Work out SLIP's configuration: timm's ViT with GELU, beside a text tower with QuickGELU."""
    width, _, patch_size, _ = weights["visual.patch_embed.proj.weight"].shape
    patches_across = math.isqrt(weights["visual.pos_embed"].shape[1] - 1)
    image_size = patches_across * patch_size
    vision_config = {
        "image_size": image_size,
        "timm_model_name": "vit_base_patch16_224",
        "timm_pool": "token",
        "timm_proj": "linear",
        "timm_model_kwargs": {
            "img_size": image_size,
            "patch_size": patch_size,
            "embed_dim": width,
            "depth": _count_layers(weights, "visual.blocks."),
            "num_heads": 12 if width == 384 else width // _HEAD_WIDTH,  # SLIP's ViT-S has 12
            "qk_norm": "visual.blocks.0.attn.q_norm.weight" in weights,
        },
    }
    return _model_config(weights, vision_config, quick_gelu=True)


def _model_config(weights: _Weights, vision_config: _Config, quick_gelu: bool) -> _Config:
    """Complete a configuration with the text tower, which both layouts name alike."""
    vocabulary_size, width = weights["token_embedding.weight"].shape
    text_config = {
        "context_length": len(weights["positional_embedding"]),
        "vocab_size": vocabulary_size,
        "width": width,
        "heads": width // _HEAD_WIDTH,
        "layers": _count_layers(weights, "transformer.resblocks."),
    }
    return {
        "embed_dim": weights["text_projection"].shape[1],
        "quick_gelu": quick_gelu,
        "vision_cfg": vision_config,
        "text_cfg": text_config,
    }


def _rename_slip_weights(weights: _Weights) -> _Weights:
    """Name SLIP's weights as open_clip names a timm tower's. `image_mlp` is only for training."""
    renamed = {
        re.sub(r"^visual\.", "visual.trunk.", name): weight
        for name, weight in weights.items()
        if not name.startswith(("image_mlp.", "image_projection"))
    }
    renamed["visual.head.proj.weight"] = weights["image_projection"].T
    return renamed


def _count_layers(weights: _Weights, prefix: str) -> int:
    """Count the different layer numbers that follow `prefix` in the weights' names."""
    endings = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
    return len({ending.split(".")[0] for ending in endings})
