"""Token sequences as prefix trees in fixed blocks: no padding to speak of, and no prefix twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    """A slot holds a token, its position, and which slots of its block lead up to it."""

    tokens: NDArray[np.int64]  # [blocks, size]
    positions: NDArray[np.int64]  # [blocks, size]
    sees: NDArray[np.bool_]  # [blocks, size, size]; every slot sees itself
    ends: NDArray[np.int64]  # for each sequence, its last token's slot among all the blocks'


def pack(sequences: Sequence[Tokens], size: int) -> Packing:
    """No sequence may be empty. Blocks grow to hold the longest one."""
    size = max(size, *map(len, sequences))
    slots: list[tuple[int, int, int]] = []  # token, position, and the slot before it or -1
    ends = np.empty(len(sequences), np.int64)
    previous: Tokens = ()
    path: list[int] = []  # the slots of `previous`
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        pairs = zip(sequence, previous, strict=False)
        shared = next((at for at, (a, b) in enumerate(pairs) if a != b), len(previous))
        if len(sequence) - shared > (room := -len(slots) % size):
            slots += [(0, 0, -1)] * room
            shared = 0
        del path[shared:]
        for position in range(shared, len(sequence)):
            slots.append((sequence[position], position, path[-1] if path else -1))
            path.append(len(slots) - 1)
        ends[number], previous = path[-1], sequence
    slots += [(0, 0, -1)] * (-len(slots) % size)

    tokens, positions, before = np.array(slots, np.int64).T
    sees, rows = np.zeros((len(slots), size), bool), np.arange(len(slots))
    reached = rows
    while len(rows):
        sees[rows, reached % size] = True
        going = before[reached] >= 0
        rows, reached = rows[going], before[reached[going]]
    shape = (-1, size)
    return Packing(
        tokens.reshape(shape), positions.reshape(shape), sees.reshape(*shape, size), ends
    )
