"""Which packets must be decoded to see some frames. Pure functions over a packet table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class PacketRun:
    """Packets `first` (a keyframe) to `last`, in decode order, and those wanted among them."""

    first: int
    last: int
    wanted: list[int]  # in display order


def plan_runs(
    stamps: NDArray[np.int64], keyframes: NDArray[np.int64], wanted: Sequence[int]
) -> list[PacketRun]:
    """Return the GOP prefixes that hold the `wanted` packets, which come in display order.

    `stamps` has every packet's display timestamp in decode order; `keyframes` has the rising
    numbers of the packets where decoding may start.
    """
    runs: list[PacketRun] = []
    for packet in wanted:
        key = int(np.searchsorted(keyframes, packet, side="right")) - 1
        # In an open GOP, a frame shown before its keyframe also refers to the GOP before.
        while key >= 0 and stamps[keyframes[key]] > stamps[packet]:
            key -= 1
        run = PacketRun(int(keyframes[key]) if key >= 0 else 0, packet, [packet])
        while runs and run.first <= runs[-1].last:
            before = runs.pop()
            before.wanted += run.wanted
            run = PacketRun(min(before.first, run.first), max(before.last, run.last), before.wanted)
        runs.append(run)
    return runs
