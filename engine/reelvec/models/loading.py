"""Loading an embedding model into torch, and making its card.

reelvec resizes frames and tokenizes texts with code of its own. Both are checked here against the
library that the model came with.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from reelvec.errors import ModelError, first_line
from reelvec.models import probes
from reelvec.models.card import (
    ModelCard,
    Tokenize,
    portable_tokenizer,
    quick_tokenizer,
    quick_tokenizer_data,
)
from reelvec.models.names import ModelSource, digest_of, fingerprint
from reelvec.models.towers import CausalParts, Checkpoint, ImageTower, TextTower, fuse_quick_gelu
from reelvec_export import no_warnings

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MAX_MEAN_LEVELS = 0.5  # Pillow and torchvision resize within 0.1 of each other


class Towers(NamedTuple):
    """The two halves of a model, which share one network."""

    image: ImageTower
    text: TextTower


@dataclass(frozen=True)
class LoadedModel:
    """A model's weights in memory, in fp32 on the CPU. `Checkpoint` explains the last fields."""

    card: ModelCard
    image_tower: ImageTower
    text_tower: TextTower
    tokenizer_data: bytes
    original_tokenize: Tokenize
    causal_parts: Callable[[Any], CausalParts] | None

    @cached_property
    def quick_copy(self) -> bytes | None:
        """The data of the tokenizer's quick copy, if it has one that gives the library's ids."""
        if self.card.text.kind != "tokenizers":
            return None
        data = quick_tokenizer_data(self.tokenizer_data)
        if data is None:
            return None
        try:
            copy = quick_tokenizer(self.card.text, data)
        except RuntimeError:  # SentencePiece refuses the vocabulary
            return None
        return data if _agree(copy, self.original_tokenize) else None

    def frame_operations(self) -> int:
        """Count the image tower's multiplications and additions for one frame."""
        size = self.card.preprocess
        pixels = torch.zeros((1, size.height, size.width, 3), dtype=torch.uint8)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.image_tower(pixels)
        return int(counter.get_total_flops())

    def copy_towers(self, device: torch.device | str, precision: str) -> Towers:
        """Copy both towers to a device, with their weights at a precision.

        The copies still normalise pixels, and give their vectors, in fp32.
        """
        image_tower, text_tower = deepcopy((self.image_tower, self.text_tower))
        # The network is shared, so what is done to it here is done to the text tower too.
        fuse_quick_gelu(image_tower.network)
        image_tower.dtype = _DTYPES[precision]
        image_tower.network.to(image_tower.dtype)
        return Towers(image_tower.to(device), text_tower)


def load_model(name: str, source: ModelSource) -> LoadedModel:
    """Load a model, or raise `ModelError`.

    No repository's code is run, and pickles are opened for their tensors alone.
    """
    try:
        # The libraries warn about steps that are checked here, and refused if they fail.
        with no_warnings(), TemporaryDirectory() as scratch:
            checkpoint = _read_checkpoint(source, Path(scratch))
            return _build_model(name, checkpoint)
    except pickle.UnpicklingError as error:
        cause = "its checkpoint is damaged, or a pickle that holds more than tensors"
        raise ModelError(f"cannot load model {name!r}: {cause}") from error
    except Exception as error:  # the libraries raise every kind, from OSError to KeyError
        raise ModelError(f"cannot load model {name!r}: {first_line(error)}") from error


def _read_checkpoint(source: ModelSource, scratch: Path) -> Checkpoint:
    if source.layout == "transformers":
        from reelvec.models import _transformers

        return _transformers.load_repository(source.location, source.folder, source.revision)
    from reelvec.models import _open_clip

    if source.layout == "authors":
        return _open_clip.load_authors_file(source.location, source.folder, scratch)
    if source.layout == "open_clip":
        return _open_clip.load_repository(source.location, source.folder)
    return _open_clip.load_tag(source.location)


def _build_model(name: str, checkpoint: Checkpoint) -> LoadedModel:
    checkpoint.network.requires_grad_(False)
    image_tower = ImageTower(checkpoint).eval()
    text_tower = TextTower(checkpoint).eval()
    _check_preprocess(checkpoint, image_tower)
    return LoadedModel(
        card=_make_card(name, checkpoint, text_tower),
        image_tower=image_tower,
        text_tower=text_tower,
        tokenizer_data=checkpoint.tokenizer_data,
        original_tokenize=checkpoint.original_tokenize,
        causal_parts=checkpoint.causal_parts,
    )


def _make_card(name: str, checkpoint: Checkpoint, text_tower: TextTower) -> ModelCard:
    ids = checkpoint.original_tokenize(probes.TEXTS[:1])
    _, dimension = text_tower(torch.from_numpy(ids)).shape
    pinned_name = name
    if checkpoint.revision:
        hub_id, _, _ = name.partition("@")
        pinned_name = f"{hub_id}@{checkpoint.revision}"
    text_format = checkpoint.text
    if not _tokenizer_copy_agrees(checkpoint):
        text_format = replace(text_format, kind="own")
    return ModelCard(
        name=name,
        pinned_name=pinned_name,
        fingerprint=fingerprint(name),
        space=digest_of([_hash_weights(checkpoint.weight_files), checkpoint.architecture]),
        dimension=dimension,
        preprocess=checkpoint.preprocess,
        text=text_format,
    )


def _check_preprocess(checkpoint: Checkpoint, tower: ImageTower) -> None:
    """Raise unless reelvec's resize and crop give the library's pixels, wide or tall."""
    for picture in (probes.picture(0), probes.picture(1, 240, 427)):
        pixels = torch.tensor(checkpoint.preprocess.apply(picture))
        [ours] = tower.normalise(pixels[None])
        theirs = checkpoint.original_preprocess(picture)
        if ours.shape != theirs.shape or _mean_levels(ours - theirs, tower) > _MAX_MEAN_LEVELS:
            raise ModelError("its preprocessing is neither a squash nor a resize and centre crop")


def _mean_levels(difference: torch.Tensor, tower: ImageTower) -> float:
    """Return the mean size of a difference of normalised pixels, on the scale of 0 to 255."""
    return float((difference * tower.std).abs().mean())


def _tokenizer_copy_agrees(checkpoint: Checkpoint) -> bool:
    if not checkpoint.tokenizer_data:
        return False
    try:
        copy = portable_tokenizer(checkpoint.text, checkpoint.tokenizer_data)
    except KeyError:  # a text cleaner that has no copy
        return False
    return _agree(copy, checkpoint.original_tokenize)


def _agree(copy: Tokenize, original: Tokenize) -> bool:
    return np.array_equal(copy(probes.TEXTS), original(probes.TEXTS))


def _hash_weights(files: list[Path]) -> list[str]:
    """Hash values alone, so that a model saved again under other names keeps its stores."""
    hashes = []
    for file in files:
        for value in _read_values(file):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                weights = value.detach().float().contiguous().numpy()
                hashes.append(hashlib.sha256(weights.data).hexdigest())
    return sorted(hashes)


def _read_values(file: Path) -> Iterator[object]:
    """Yield the values of a weights file. Those of a pickle need not all be tensors."""
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as tensors:
            yield from map(tensors.get_tensor, tensors.keys())
    else:
        state = torch.load(file, map_location="cpu", weights_only=True)
        yield from state.get("state_dict", state).values()
