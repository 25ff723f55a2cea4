"""The output file. At every moment it holds each product at most once, and loses no row."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from reelvec.errors import InputError, ReelvecError
from reelvec.extract.cache import work_folder
from reelvec.extract.rows import Row
from reelvec.sheets import TABLE_SUFFIXES
from reelvec.writing import replace_file


def encode_row(row: Row) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def check_name(path: Path) -> None:
    """Under a table's name, JSON Lines would open in no program, this one included."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"will not write {path}: the rows are JSON Lines, so end its name in .jsonl"
        )


def _is_read(line: bytes) -> bool:
    return bool(json.loads(line).get("outcome") != "failed")


class Output:
    """New products are appended as they end. Rows that change are put in place when it closes.

    Rows of products that this run leaves out stay, unless they were made with another `recipe`:
    then the whole file is moved to `moved_to`, so that no file mixes two set-ups.
    """

    def __init__(self, path: Path, order: Iterable[str]) -> None:
        self._path, self._order = path, list(order)
        self._lines: dict[str, bytes] = {}
        self._recipes: list[object] = []
        self._exits = ExitStack()
        self.moved_to: Path | None = None

    def __enter__(self) -> Self:
        check_name(self._path)
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"cannot write {self._path}: it is not a regular file")
        with ExitStack() as exits:
            self._load()  # before anything is made beside a file that is not ours
            work_folder(self._path).mkdir(parents=True, exist_ok=True)
            try:
                exits.enter_context(FileLock(work_folder(self._path) / "lock", timeout=0))
            except Timeout:
                raise ReelvecError(f"another run is writing {self._path}") from None
            self._load()
            self._exits = exits.pop_all()
        return self

    def start(self, recipe: object) -> None:
        if any(other != recipe for other in self._recipes):
            stamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
            self.moved_to = work_folder(self._path) / f"replaced-{stamp}.jsonl"
            replace_file(self.moved_to, self._lines.values())
            self._lines.clear()
        self._rewrite()
        self._exits.callback(self._rewrite)
        self._file = self._exits.enter_context(self._path.open("ab"))

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def put(self, row: Row) -> None:
        line, is_new = encode_row(row), row["item_id"] not in self._lines
        if not is_new and row["outcome"] == "failed" and _is_read(self._lines[row["item_id"]]):
            return  # a mistyped folder or a server that is down costs no earlier result
        self._lines[row["item_id"]] = line
        if is_new:
            self._file.write(line)
            self._file.flush()

    def rows(self) -> Iterator[Row]:
        return map(json.loads, self._in_order())

    def _in_order(self) -> list[bytes]:
        items = dict.fromkeys([*self._order, *self._lines])
        return [self._lines[item] for item in items if item in self._lines]

    def _rewrite(self) -> None:
        replace_file(self._path, self._in_order())

    def _load(self) -> None:
        self._lines, self._recipes = {}, []
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    self._lines[row["item_id"]], recipe = line.rstrip() + b"\n", row["recipe"]
                    self._recipes += [recipe] if recipe not in self._recipes else []
                except (ValueError, KeyError, TypeError, RecursionError):
                    is_torn = not line.endswith(b"\n") and work_folder(self._path).exists()
                    if line.strip() and not (is_torn and b'{"item_id": "'.startswith(line[:13])):
                        cause = f"line {number} is not a row of `reelvec extract`"
                        raise InputError(f"will not write over {self._path}: {cause}") from None
