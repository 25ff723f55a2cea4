"""The torch backend for the CPU, and the causal text tower that torch runs on any device.

`TorchRuntime` runs the model's own code in fp32, and is the reference for every other backend.

`CausalTower` runs a text tower another way. In a causal tower a token's state depends only on the
tokens before it. So "Question: Q Answer:" has the same keys and values under each of a thousand
answers, and nothing after the end token matters. It therefore computes a shared prefix only once,
and no padding.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from reelvec.models import probes
from reelvec.models.model import EmbeddingModel
from reelvec.models.towers import CausalParts
from reelvec.runtimes import Backend
from reelvec.runtimes.text import Packing, Tokens, pack
from reelvec_export import FP32_TOLERANCE, HALF_TOLERANCE, ParityError, check_parity

_TEXT_BLOCK = 128  # slots


class TorchRuntime:
    """The `Runtime` that runs the model's own torch code, in fp32 on the CPU."""

    batch_size = 8
    concurrency = 1

    def __init__(self, model: EmbeddingModel, cores: int) -> None:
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


class CausalTower:
    """A causal text tower that encodes every pair of a prefix and a packed ending.

    Its states have one row for each prefix: first that prefix's tokens, padded to the longest
    prefix, and then the slots of all the endings' blocks.
    """

    def __init__(self, parts: CausalParts, end_id: int) -> None:
        self._parts = parts
        self._end_id = end_id
        self.device = parts.tokens.device

    def trim(self, ids: NDArray[np.int64]) -> list[Tokens]:
        """Cut padded rows after their end token."""
        ends = (ids == self._end_id).argmax(axis=1).tolist()
        return [tuple(row[: end + 1]) for row, end in zip(ids.tolist(), ends, strict=True)]

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the raw vectors [N, D] of whole texts, as the endings of an empty prefix."""
        vectors = self.encode([()], pack(self.trim(ids), _TEXT_BLOCK))
        return vectors[0].cpu().numpy()

    @torch.inference_mode()
    def encode(self, prefixes: Sequence[Tokens], endings: Packing) -> torch.Tensor:
        """Return the raw vectors of all the pairs, float32 [prefixes, endings, D] on the device."""
        longest = max(map(len, prefixes))
        padded = np.zeros((len(prefixes), longest), np.int64)
        for row, prefix in zip(padded, prefixes, strict=True):
            row[: len(prefix)] = prefix
        lengths = self._on_device([len(prefix) for prefix in prefixes])
        end_columns = longest + self._on_device(endings.ends)
        states = self._embed(self._on_device(padded), lengths, endings)
        bias = self._attention_bias(lengths, longest, endings).to(states.dtype)

        for layer in self._parts.layers:
            qkv = layer.qkv(layer.norm(states)).unflatten(2, (3, layer.heads, -1))
            prefix_qkv = qkv[:, :longest]
            blocks_qkv = qkv[:, longest:].unflatten(1, endings.tokens.shape)
            attended = _attend(prefix_qkv, blocks_qkv, bias)
            if layer is self._parts.layers[-1]:  # only the end tokens are read from here on
                states = states[:, end_columns]
                attended = attended[:, end_columns]
            states += layer.out(attended)
            states += layer.feed_forward(states)
        return self._parts.head(states).float()

    def _embed(
        self, prefix_ids: torch.Tensor, lengths: torch.Tensor, endings: Packing
    ) -> torch.Tensor:
        """Return the first states, [prefixes, longest prefix + slots, width]."""
        parts = self._parts
        slot_ids = self._on_device(endings.tokens.ravel())
        slot_positions = lengths[:, None] + self._on_device(endings.positions.ravel())
        prefix_states = parts.tokens[prefix_ids] + parts.positions[: prefix_ids.shape[1]]
        slot_states = parts.tokens[slot_ids] + parts.positions[slot_positions]
        return torch.cat([prefix_states, slot_states], dim=1)

    def _attention_bias(
        self, lengths: torch.Tensor, longest: int, endings: Packing
    ) -> torch.Tensor:
        """Return 0 where a slot may look and -infinity elsewhere.

        A slot sees its prefix, and the slots of its block that lead up to it. The shape is
        [prefixes * blocks, 1, block size, longest prefix + block size].
        """
        blocks, block_size = endings.tokens.shape
        is_token = torch.arange(longest, device=self.device) < lengths[:, None]
        sees_prefix = is_token[:, None, None].expand(-1, blocks, block_size, -1)
        sees_block = self._on_device(endings.sees).expand(len(lengths), -1, -1, -1)
        visible = torch.cat([sees_prefix, sees_block], dim=3)
        return torch.where(visible, 0, -torch.inf).flatten(0, 1)[:, None]

    def _on_device(self, values: object) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)


def _attend(prefix_qkv: torch.Tensor, blocks_qkv: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Return the attention's output for all tokens, [prefixes, longest prefix + slots, width].

    `prefix_qkv` is [prefixes, longest prefix, 3, heads, head width], and `blocks_qkv` is
    [prefixes, blocks, block size, 3, heads, head width].
    """
    prefixes, blocks, _, _, heads, head_width = blocks_qkv.shape
    # Each block attends as a sequence of its own, with its prefix's keys and values put before it.
    prefix_kv = prefix_qkv[:, None, :, 1:].expand(-1, blocks, -1, -1, -1, -1)
    joined_kv = torch.cat([prefix_kv, blocks_qkv[:, :, :, 1:]], 2).flatten(0, 1)
    keys, values = joined_kv.permute(2, 0, 3, 1, 4)  # [prefixes * blocks, heads, tokens, width]
    queries = blocks_qkv[:, :, :, 0].flatten(0, 1).transpose(1, 2)
    of_slots = scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2)
    of_slots = of_slots.reshape(prefixes, -1, heads * head_width)
    if prefix_qkv.shape[1] == 0:
        return of_slots

    queries, keys, values = prefix_qkv.permute(2, 0, 3, 1, 4)
    of_prefix = scaled_dot_product_attention(queries, keys, values, is_causal=True)
    return torch.cat([of_prefix.transpose(1, 2).flatten(2), of_slots], dim=1)


def open_causal(backend: Backend, model: EmbeddingModel) -> CausalTower | None:
    """Return the model's `CausalTower`, or None unless that gives the model's own vectors."""
    loaded = model.load()
    if loaded.causal_parts is None:
        return None
    device = backend.gpu.device if backend.gpu else "cpu"
    network = loaded.copy_towers(device, backend.precision).text.network
    ids = model.tokenize([*probes.TEXTS[:3], ""])
    end_id = int(ids[-1, 1])  # the empty text is a start token and an end token
    tolerance = FP32_TOLERANCE if backend.precision == "fp32" else HALF_TOLERANCE
    try:
        tower = CausalTower(loaded.causal_parts(network), end_id)
        want = _run(loaded.text_tower, torch.from_numpy(ids))
        check_parity(tower.encode_tokens(ids), want, tolerance)
    except (AttributeError, TypeError, ParityError):  # one of open_clip's many other towers
        return None
    return tower
