"""CLIP with random weights. The tiny one lets everything around the encoder show; tests use it."""

from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2}
IMAGE_SIZE = 32
TINY_VISION = TOWER | {"image_size": IMAGE_SIZE, "patch_size": 8}
VIT_B_16 = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
VIT_B_16 |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}


def save_tiny_clip(folder: Path, seed: int = 0) -> Path:
    return save_random_clip(folder, TINY_VISION, 24, seed)


def save_random_clip(folder: Path, vision: dict[str, int], width: int, seed: int = 0) -> Path:
    """The text tower is always tiny."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    start, end = len(tokens) - 2, len(tokens) - 1
    text = {"vocab_size": len(tokens), "bos_token_id": start, "eos_token_id": end}
    config = transformers.CLIPConfig(
        text_config=TOWER | text | {"pad_token_id": end},
        vision_config=vision,
        projection_dim=width,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.CLIPModel(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocabulary, []).save_pretrained(folder)
    side = vision["image_size"]
    square = {"height": side, "width": side}
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=square)
    processor.save_pretrained(folder)
    return folder


def quieten_transformers() -> None:
    """Its notes and bars would bury the results."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
