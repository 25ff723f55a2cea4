"""A random CLIP small enough that everything around the encoder shows. Tests use it too."""

from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2}
IMAGE_SIZE = 32


def save_tiny_clip(folder: Path, seed: int = 0) -> Path:
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    start, end = len(tokens) - 2, len(tokens) - 1
    text = {"vocab_size": len(tokens), "bos_token_id": start, "eos_token_id": end}
    config = transformers.CLIPConfig(
        text_config=TOWER | text | {"pad_token_id": end},
        vision_config=TOWER | {"image_size": IMAGE_SIZE, "patch_size": 8},
        projection_dim=24,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.CLIPModel(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocabulary, []).save_pretrained(folder)
    square = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": IMAGE_SIZE}, crop_size=square
    )
    processor.save_pretrained(folder)
    return folder
