"""The model's own torch code, in fp32 on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention as attend

from reelvec.models import probes
from reelvec.models.model import Model
from reelvec.models.towers import CausalParts
from reelvec.runtimes.base import Backend
from reelvec.runtimes.text import Packing, Tokens, pack
from reelvec_export.parity import FP32_TOLERANCE, HALF_TOLERANCE, ParityError, check_parity


class TorchRuntime:
    batch_size = 8
    concurrency = 1

    def __init__(self, model: Model, cores: int) -> None:
        self._model = model
        if torch.get_num_threads() > cores:  # torch does not see a cgroup's quota
            torch.set_num_threads(cores)

    def load_image_tower(self) -> None:
        self._model.load()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        return _run(self._model.load().image_tower, torch.from_numpy(np.concatenate(parts)))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return _run(self._model.load().text_tower, torch.from_numpy(ids))


def _run(tower: torch.nn.Module, batch: torch.Tensor) -> NDArray[np.float32]:
    with torch.inference_mode():
        vectors: NDArray[np.float32] = tower(batch).contiguous().numpy()
    return vectors


# MERGED: A causal text tower that computes no padding, and a shared prefix only once.
# MERGED:
# MERGED: So "Question: Q Answer:" has the same keys
# MERGED: and values under answers, and nothing after the end token matters.
# MERGED:

_TEXT_BLOCK = 128


class CausalTower:
    def __init__(self, parts: CausalParts, end_id: int) -> None:
        self._parts, self._end_id = parts, end_id
        self.device = parts.tokens.device

    def trim(self, ids: NDArray[np.int64]) -> list[Tokens]:
        """Cut padded rows after their end token."""
        ends = (ids == self._end_id).argmax(axis=1).tolist()
        return [tuple(row[: end + 1]) for row, end in zip(ids.tolist(), ends, strict=True)]

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.encode([()], pack(self.trim(ids), _TEXT_BLOCK))[0].cpu().numpy()

    @torch.inference_mode()
    def encode(self, prefixes: Sequence[Tokens], endings: Packing) -> torch.Tensor:
        """Return raw float32 [prefixes, endings, D] on the device, for every pair of them."""
        parts, count, (blocks, size) = self._parts, len(prefixes), endings.tokens.shape
        longest = max(map(len, prefixes))
        padded = np.array([(*p, *[0] * (longest - len(p))) for p in prefixes], np.int64)
        lengths, starts, tokens, positions, sees, ends = (
            torch.as_tensor(values, device=self.device)
            for values in (
                [len(prefix) for prefix in prefixes],
                padded,
                endings.tokens.ravel(),
                endings.positions.ravel(),
                endings.sees,
                endings.ends,
            )
        )
        # One row for each prefix: its own tokens, then the slots of all the blocks.
        states = torch.cat(
            [
                parts.tokens[starts] + parts.positions[:longest],
                parts.tokens[tokens] + parts.positions[lengths[:, None] + positions],
            ],
            dim=1,
        )
        real = torch.arange(longest, device=self.device) < lengths[:, None]
        visible = torch.cat(
            [real[:, None, None].expand(-1, blocks, size, -1), sees.expand(count, -1, -1, -1)],
            dim=3,
        )
        bias = torch.where(visible, 0, -torch.inf).to(states.dtype).flatten(0, 1)[:, None]
        for layer in parts.layers:
            qkv = layer.qkv(layer.norm(states)).unflatten(2, (3, layer.heads, -1))
            mixed = _attention(
                qkv[:, :longest], qkv[:, longest:].unflatten(1, (blocks, size)), bias
            )
            if layer is parts.layers[-1]:  # only the end tokens are read from here on
                states, mixed = states[:, longest + ends], mixed[:, longest + ends]
            states += layer.out(mixed)
            states += layer.feed_forward(states)
        return parts.head(states).float()


def _attention(prefix: torch.Tensor, blocks: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Take [count, longest, 3, heads, d] and [count, blocks, size, 3, heads, d]."""
    shared = prefix[:, None, :, 1:].expand(-1, blocks.shape[1], -1, -1, -1, -1)
    keys, values = torch.cat([shared, blocks[:, :, :, 1:]], 2).flatten(0, 1).permute(2, 0, 3, 1, 4)
    queries = blocks[:, :, :, 0].flatten(0, 1).transpose(1, 2)
    mixed = attend(queries, keys, values, bias).transpose(1, 2)
    mixed = mixed.reshape(len(prefix), -1, mixed.shape[2] * mixed.shape[3])
    if not prefix.shape[1]:
        return mixed
    queries, keys, values = prefix.permute(2, 0, 3, 1, 4)
    own = attend(queries, keys, values, is_causal=True).transpose(1, 2).flatten(2)
    return torch.cat([own, mixed], dim=1)


def open_causal(backend: Backend, model: Model) -> CausalTower | None:
    """Return None unless this way of running the tower gives the model's own vectors."""
    loaded = model.load()
    if loaded.causal_parts is None:
        return None
    _, tower = loaded.copy_towers(backend.gpu.device if backend.gpu else "cpu", backend.precision)
    ids = model.tokenize([*probes.TEXTS[:3], ""])
    try:
        causal = CausalTower(loaded.causal_parts(tower.network), end_id=int(ids[-1, 1]))
        with torch.inference_mode():
            want = loaded.text_tower(torch.from_numpy(ids)).numpy()
        tolerance = FP32_TOLERANCE if backend.precision == "fp32" else HALF_TOLERANCE
        check_parity(causal.encode_tokens(ids), want, tolerance)
    except (AttributeError, TypeError, ParityError):  # one of open_clip's many other towers
        return None
    return causal
