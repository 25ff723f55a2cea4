"""TODO: say what this is."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.media.files import Stamp, touched_since
from reelvec.models.card import ModelCard


@dataclass(frozen=True)
class StoreSettings:
    """The model, frame count and preset of the latest indexing run: the defaults for the next."""

    store_id: str
    card: ModelCard
    frames: int
    preset: str

    def check_space(self, card: ModelCard, folder: Path) -> None:
        # Other preprocessing gives other vectors too. Comparing the cards first is faster.
        if card != self.card and card.recipe != self.card.recipe:
            theirs = "an earlier version of " if card.name == self.card.name else ""
            raise StoreError(
                f"the store {folder} was built with {theirs}{self.card.name}, whose vectors cannot "
                f"be compared with those of {card.name}: use that model, or another store"
            )


@dataclass(frozen=True)
class StoredItem:
    """What is remembered of a path. `sampling`, `recipe` and `frames` are None when inactive."""

    path: str
    stamp: Stamp
    digest: bytes | None
    sampling: int | None
    recipe: str | None
    frames: int | None
    failure: str | None
    failed_with: str | None
    metadata: str  # JSON
    state_ns: int  # when all of the above but the metadata was last written, or 0
    metadata_ns: int  # when the metadata was given, under whatever name, or 0
    birth: str | None  # this and the next three are the item's row in `arrivals`
    arrived_ns: int
    edited_ns: int | None
    is_settled: bool
    revision: int | None  # of the readers, for which its content's frames hold

    @property
    def is_gone(self) -> bool:
        """Say whether it was deleted. One that awaits its vectors, after a repair, was not."""
        return self.sampling is None and self.failure is None and self.state_ns > 0

    @property
    def is_imported(self) -> bool:
        return self.stamp.size is None

    def is_as_indexed(self, stamp: Stamp) -> bool:
        """Say, from sizes and times alone, whether the file at its path is unchanged."""
        return self.stamp == stamp and not touched_since(self.path, self.state_ns)


class StoredWindow(NamedTuple):
    """A window of one item that is in the results."""

    id: int
    item: int
    path: str
    start_us: int
    end_us: int
    metadata: str  # JSON
    is_imported: bool
    vector: NDArray[np.float32]


MAX_METADATA_BYTES = 64 << 10  # of one item


def checked_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return them as JSON values, less those that are missing. Raises `ValueError`."""
    present = {
        str(key): value
        for key, value in values.items()
        if value is not None and not (isinstance(value, float) and not math.isfinite(value))
    }
    text = json.dumps(present, default=str, allow_nan=False, ensure_ascii=False)
    if len(text.encode(errors="replace")) > MAX_METADATA_BYTES:
        raise ValueError(f"an item's metadata is past the limit of {MAX_METADATA_BYTES >> 10} KiB")
    return dict(json.loads(text.encode(errors="replace")))
