"""Load a model into torch, and check reelvec's preprocessing and tokenizer against its own."""

import hashlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from reelvec.errors import ModelError, first_line
from reelvec.models import probes
from reelvec.models.card import ModelCard, Tokenize, portable_tokenizer
from reelvec.models.names import ModelSource, digest_of, fingerprint
from reelvec.models.towers import CausalParts, Checkpoint, ImageTower, TextTower, fuse_quick_gelu

_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MAX_MEAN_LEVELS = 0.5  # Pillow and torchvision resize within 0.1 of each other


@dataclass(frozen=True)
class LoadedModel:
    card: ModelCard
    image_tower: ImageTower
    text_tower: TextTower
    tokenizer_data: bytes
    library_tokenize: Tokenize
    causal_parts: Callable[[Any], CausalParts] | None

    def frame_operations(self) -> int:
        """Count the image tower's multiplications and additions for one frame."""
        size = self.card.preprocess
        pixels = torch.zeros((1, size.height, size.width, 3), dtype=torch.uint8)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.image_tower(pixels)
        return int(counter.get_total_flops())

    def placed(self, device: torch.device | str, precision: str) -> tuple[ImageTower, TextTower]:
        """Return copies of both towers. They still normalise pixels and give vectors in fp32."""
        image_tower, text_tower = deepcopy((self.image_tower, self.text_tower))
        fuse_quick_gelu(image_tower.network)
        image_tower.dtype = _TYPES[precision]
        image_tower.network.to(image_tower.dtype)
        return image_tower.to(device), text_tower  # the network is shared


def load_model(name: str, source: ModelSource) -> LoadedModel:
    """No repository's code is run, and pickles are opened for their tensors alone."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # about steps that are checked here, and refused if they fail
    try:
        with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as scratch:
            return _assemble(name, _read_checkpoint(source, Path(scratch)))
    except pickle.UnpicklingError as error:
        cause = "its checkpoint is damaged, or a pickle that holds more than tensors"
        raise ModelError(f"cannot load model {name!r}: {cause}") from error
    except Exception as error:  # the libraries raise every kind, from OSError to KeyError
        raise ModelError(f"cannot load model {name!r}: {first_line(error)}") from error
    finally:
        logging.disable(level)


def _read_checkpoint(source: ModelSource, scratch: Path) -> Checkpoint:
    if source.layout == "transformers":
        from reelvec.models import _transformers

        return _transformers.load(source.location, source.folder, source.revision)
    from reelvec.models import _open_clip

    if source.layout == "authors":
        from reelvec.models._open_clip import convert

        convert(source.location, source.folder, scratch)
        return _open_clip.load_repository(str(scratch), scratch)
    if source.layout == "open_clip":
        return _open_clip.load_repository(source.location, source.folder)
    return _open_clip.load_tag(source.location)


def _assemble(name: str, checkpoint: Checkpoint) -> LoadedModel:
    checkpoint.network.requires_grad_(False)
    image_tower, text_tower = ImageTower(checkpoint).eval(), TextTower(checkpoint).eval()
    _check_preprocess(checkpoint, image_tower)
    vector = text_tower(torch.from_numpy(checkpoint.library_tokenize(probes.TEXTS[:1])))
    revision = checkpoint.revision
    card = ModelCard(
        name=name,
        pinned_name=f"{name.partition('@')[0]}@{revision}" if revision else name,
        fingerprint=fingerprint(name),
        space=digest_of([_hash_weights(checkpoint.weight_files), checkpoint.architecture]),
        dimension=vector.shape[1],
        preprocess=checkpoint.preprocess,
        text=checkpoint.text if _copy_agrees(checkpoint) else replace(checkpoint.text, kind="own"),
    )
    return LoadedModel(
        card,
        image_tower,
        text_tower,
        checkpoint.tokenizer_data,
        checkpoint.library_tokenize,
        checkpoint.causal_parts,
    )


def _check_preprocess(checkpoint: Checkpoint, tower: ImageTower) -> None:
    for picture in (probes.picture(0), probes.picture(1, 240, 427)):
        ours = tower.normalise(torch.tensor(checkpoint.preprocess.apply(picture))[None])[0]
        own = checkpoint.library_preprocess(picture)
        if ours.shape != own.shape or ((ours - own) * tower.std).abs().mean() > _MAX_MEAN_LEVELS:
            raise ModelError("its preprocessing is neither a squash nor a resize and centre crop")


def _copy_agrees(checkpoint: Checkpoint) -> bool:
    if not checkpoint.tokenizer_data:
        return False
    try:
        copy = portable_tokenizer(checkpoint.text, checkpoint.tokenizer_data)
    except KeyError:  # a text cleaner with no copy here
        return False
    return np.array_equal(copy(probes.TEXTS), checkpoint.library_tokenize(probes.TEXTS))


def _hash_weights(files: list[Path]) -> list[str]:
    """Hash values alone, so that a model saved again under other names keeps its stores."""
    return sorted(
        hashlib.sha256(tensor.detach().float().contiguous().numpy().data).hexdigest()
        for file in files
        for tensor in _tensors(file)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    )


def _tensors(file: Path) -> Iterator[object]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as tensors:
            yield from map(tensors.get_tensor, tensors.keys())
    else:
        state = torch.load(file, map_location="cpu", weights_only=True)
        yield from state.get("state_dict", state).values()
