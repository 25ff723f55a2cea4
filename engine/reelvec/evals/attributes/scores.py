"""Scores and 95% intervals, overall and by group. A product's values are not independent, so
products are what the intervals count."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.evals.attributes.tally import Tally
from reelvec.extract.gold import Gold
from reelvec.extract.schema import ID_HEADINGS, NAME_HEADINGS, name_key
from reelvec.io.reading import reading
from reelvec.io.tables import find_table, read_sheets

Subtypes = dict[tuple[str, str], str]  # by product, or "" for any, and by property
METRICS = ("precision", "recall", "f1")
_IMAGE_BANDS = {3: "1-3", 6: "4-6", 10: "7-10", 15: "11-15"}
_VALUE_BANDS = {10: "0-10", 20: "11-20", 40: "21-40"}
_Z = 1.959964
_RESAMPLES = 1000


class Scores:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._cells = np.array(tally.counts, np.int64).reshape(-1, 5)
        self._products = self._cells[:, 0]

    def overall(self, way: str) -> dict[str, Any]:
        return self._of_groups(["all"], np.zeros(len(self._cells), np.int64), way)["all"]

    def breakdowns(self, gold: dict[str, Gold], subtypes: Subtypes) -> dict[str, dict[str, Any]]:
        """All are of the strict score."""
        own = [gold[item] for item in self._tally.items]
        sizes = self.per_product()[:, 0].tolist()
        by_product = {
            "category": [g.top_category or g.category or "none" for g in own],
            "leaf_category": [g.category or "none" for g in own],
            "image_count": [_band(g.image_count, _IMAGE_BANDS) for g in own],
            "attribute_count": [_band(size, _VALUE_BANDS) for size in sizes],
        }
        result = {}
        for title, labels in by_product.items():
            names, numbers = _numbered(labels)
            result[title] = self._of_groups(names, numbers[self._products])
        result["property"] = self._of_groups(*_numbered(self._tally.names))
        if subtypes:
            items = (self._tally.items[number] for number in self._products.tolist())
            labels = [
                subtypes.get((item, key)) or subtypes.get(("", key), "unlabelled")
                for item, key in zip(items, map(name_key, self._tally.names), strict=True)
            ]
            result["subtype"] = self._of_groups(*_numbered(labels))
        return result

    def per_product(self) -> NDArray[np.float64]:
        """[products, 3]: gold, predicted and strictly right values."""
        size = len(self._tally.items)
        return np.stack(
            [np.bincount(self._products, self._cells[:, n], size) for n in (1, 2, 3)], 1
        )

    def _of_groups(
        self, names: list[str], groups: NDArray[np.int64], way: str = "strict"
    ) -> dict[str, dict[str, Any]]:
        size = len(self._tally.items)
        pairs, cluster = np.unique(groups * size + self._products, return_inverse=True)
        wanted, said, right = (
            np.bincount(cluster, self._cells[:, n]) for n in (1, 2, 3 if way == "strict" else 4)
        )
        group, count = pairs // size, len(names)
        shares = [_share(right, n, group, count) for n in (said, wanted, (said + wanted) / 2)]
        totals = np.stack([np.bincount(group, n, count) for n in (right, said, wanted, None)], 1)
        return {
            name: {
                "precision": p[0], "recall": r[0], "f1": f[0],
                "correct": n[0], "predicted": n[1], "gold": n[2], "products": n[3],
                "intervals": {"precision": p[1:], "recall": r[1:], "f1": f[1:]},
            }
            for name, p, r, f, n in zip(names, *shares, totals.astype(int).tolist(), strict=True)
        }  # fmt: skip


def _share(hits: Any, trials: Any, group: Any, count: int) -> list[list[float]]:
    """For each group, its share and Wilson's interval on the size left after clustering."""
    total, clusters = np.bincount(group, trials, count), np.bincount(group, trials > 0, count)
    with np.errstate(all="ignore"):
        share = np.nan_to_num(np.bincount(group, hits, count) / total)
        squares = np.bincount(group, (hits - share[group] * trials) ** 2, count)
        variance = clusters / (clusters - 1) * squares / total**2
        size = np.minimum(total, np.fmax(clusters, share * (1 - share) / variance))
        centre, scale = share + _Z**2 / (2 * size), 1 + _Z**2 / size
        spread = _Z * np.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
        low, high = np.fmax((centre - spread) / scale, 0), np.fmin((centre + spread) / scale, 1)
    return list(np.stack([share, low, high], 1).round(4).tolist())


def difference(first: Scores, second: Scores) -> dict[str, dict[str, Any]]:
    """The first run's lead on each strict metric, with a paired bootstrap over products."""
    counts = np.concatenate([first.per_product(), second.per_product()], 1)
    random, size = np.random.default_rng(0), len(counts)
    draws = (
        np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
    )
    sums = np.array([counts.sum(0), *(draw @ counts for draw in draws)]).reshape(-1, 2, 3)
    wanted, said, right = sums.transpose(2, 0, 1)
    result = {}
    for metric, trials in zip(METRICS, (said, wanted, (said + wanted) / 2), strict=True):
        lead = np.subtract(*(right / np.maximum(trials, 0.5)).T)
        interval = np.percentile(lead[1:], [2.5, 97.5]).round(4).tolist()
        result[metric] = {"difference": round(float(lead[0]), 4), "interval": interval}
    return result


def read_subtypes(path: Path, encoding: str) -> Subtypes:
    columns = {"subtype": "subtype semanticsubtype type label 子类型 类型", "id": ID_HEADINGS}
    with reading(path):
        table = find_table(read_sheets(path, encoding), columns | {"name": NAME_HEADINGS})
        if not table or "name" not in table.places:
            raise ValueError("it has no header with `property` and `subtype`")
        if "id" in table.places:
            table = table.with_whole_numbers(table.places["id"])
        subtypes: Subtypes = {}
        for record in table.records():
            key = record.get("id", ""), name_key(record["name"])
            subtype = record["subtype"]
            if subtype and subtypes.setdefault(key, subtype) != subtype:
                raise ValueError(f"{record['name']} is both `{subtypes[key]}` and `{subtype}`")
    return subtypes


def _numbered(labels: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    names = sorted(set(labels), key=lambda name: (_first_number(name), name))
    numbers = {name: number for number, name in enumerate(names)}
    return names, np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def _first_number(name: str) -> int:
    """Bands sort by their size, and ahead of "unknown"."""
    start = name.rstrip("+").partition("-")[0]
    return int(start) if start.isdecimal() and len(start) < 4 else 1000


def _band(count: float | None, bands: dict[int, str]) -> str:
    if count is None:
        return "unknown"
    return next((name for top, name in bands.items() if count <= top), f"{max(bands) + 1}+")
