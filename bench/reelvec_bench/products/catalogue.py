"""A seeded catalogue in the benchmark's format, with each product's values spread over images."""

import json
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from PIL import Image

from reelvec.errors import InputError
from reelvec_bench.products import facts
from reelvec_bench.products.drawing import Artist, font_files, stack
from reelvec_bench.products.facts import Fact
from reelvec_bench.settings import Language

_BANNER_WIDTH = 790


class Printed(NamedTuple):
    """A value on an image. The schema may not ask for it."""

    name: str
    value: str
    variant: str = ""


def write_catalogue(folder: Path, count: int, seed: int, language: Language = "both") -> Path:
    """Return products.jsonl, which is input and gold. An image's record lists what it shows."""
    languages = ["zh", "en"] if language == "both" else [language]
    for own in languages:
        font_files(own)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty")
    (folder / "images").mkdir(parents=True)
    with (folder / "products.jsonl").open("w", encoding="utf-8") as file:
        for number in range(count):
            maker = _Maker(Random(f"{seed} {number}"), languages[number % len(languages)])
            print(
                json.dumps(maker.product(f"P{number:04d}", folder), ensure_ascii=False), file=file
            )
    return folder / "products.jsonl"


class _Maker:
    def __init__(self, random: Random, language: str) -> None:
        self._random, self._language = random, language
        self._left = random.sample(facts.FACTS, len(facts.FACTS))
        self._printed: list[Printed] = []

    def product(self, item: str, folder: Path) -> dict[str, Any]:
        random = self._random
        kind, brand = self._pick(facts.KINDS), self._pick(facts.BRANDS)
        drawings = {
            "main": lambda: self._artist().advert([f"{brand} {kind}", *self._slogans()], 800, 800),
            "specs": lambda: self._list(self._take(6)),
            "sizes": self._size_table,
            "plate": lambda: self._artist().nameplate(self._pairs(self._take(4), False), brand),
            "banner": self._banner,
        }
        records, gold = [], dict[str, list[str]]()
        for index, (role, draw) in enumerate(drawings.items()):
            self._printed, path = [], f"images/{item}_{role}.jpg"
            draw().save(folder / path, quality=random.randint(70, 90))
            source = "detail_image" if index else "main_image"
            records.append(
                {"record_id": f"{item}#{role}", "image_source": source, "image_index": index}
                | {"image_path": path, "printed": [entry._asdict() for entry in self._printed]}
            )
            for entry in self._printed:
                gold[entry.name] = list(dict.fromkeys([*gold.get(entry.name, ()), entry.value]))
        for name in random.sample(list(gold), 4):  # printed, and not asked for
            del gold[name]
        schema = [*gold, *(fact.name(self._language) for fact in self._left[:4])]  # and the reverse
        random.shuffle(schema)
        return {
            "item_id": item, "title": f"{brand} {kind}", "cate1_name": self._language,
            "cate_name": kind, "main_entity": kind, "cpv_schema": schema,
            "image_count": len(records), "images": records, "cpv_results": gold,
        }  # fmt: skip

    def _list(self, own: list[Fact], width: int | None = None) -> Image.Image:
        """Names run down, in one or two halves."""
        pairs = self._pairs(own, self._random.random() < 0.3)
        if not width and self._random.random() < 0.4:
            pairs = [left + right for left, right in zip(pairs[::2], pairs[1::2], strict=True)]
        return self._table(pairs, width)

    def _size_table(self) -> Image.Image:
        """Models run down with the names across, or the other way round."""
        random, language = self._random, self._language
        own = [facts.MODEL, *self._take(3, only_figures=True)]
        units_above = random.random() < 0.6
        grid = [[self._label(fact, units_above) for fact in own]]
        for _ in range(random.randint(1, 4)):
            figures = [fact.draw(random, language) for fact in own]
            cells = zip(own, figures, strict=True)
            grid.append([self._cell(fact, text, units_above, figures[0]) for fact, text in cells])
        is_turned = random.random() < 0.35
        return self._table([list(row) for row in zip(*grid, strict=True)] if is_turned else grid)

    def _banner(self) -> Image.Image:
        artist = self._artist()
        parts = [self._list(self._take(4), _BANNER_WIDTH)]
        parts.append(artist.cards(self._pairs(self._take(4), False), _BANNER_WIDTH))
        for _ in range(3):
            parts.append(
                artist.advert(self._slogans(), _BANNER_WIDTH, self._random.randint(500, 900))
            )
        self._random.shuffle(parts)
        return stack(parts)

    def _table(self, grid: list[list[str]], width: int | None = None) -> Image.Image:
        return self._artist().table(
            grid, self._pick(facts.TITLES), self._pick(facts.FOOTNOTES), width
        )

    def _pairs(self, own: list[Fact], units_in_labels: bool) -> list[list[str]]:
        return [
            [
                self._label(fact, units_in_labels),
                self._cell(fact, fact.draw(self._random, self._language), units_in_labels),
            ]
            for fact in own
        ]

    def _label(self, fact: Fact, with_unit: bool) -> str:
        gap = " " if self._language == "en" else ""
        return fact.name(self._language) + (
            f"{gap}({fact.unit})" if with_unit and fact.unit else ""
        )

    def _cell(self, fact: Fact, figure: str, unit_is_in_label: bool, variant: str = "") -> str:
        self._printed.append(Printed(fact.name(self._language), figure + fact.unit, variant))
        gap = " " if self._language == "en" else ""
        return figure if unit_is_in_label else f"{figure}{gap}{fact.unit}".strip()

    def _take(self, count: int, only_figures: bool = False) -> list[Fact]:
        taken = [fact for fact in self._left if fact.figure or not only_figures][:count]
        self._left = [fact for fact in self._left if fact not in taken]
        return taken

    def _slogans(self) -> list[str]:
        return [self._pick([slogan]) for slogan in self._random.sample(facts.SLOGANS, 2)]

    def _pick(self, options: Sequence[str]) -> str:
        return self._random.choice(options).split("=")[self._language != "zh"]

    def _artist(self) -> Artist:
        return Artist(self._random, self._language)
