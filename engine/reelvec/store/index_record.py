"""What a store says of its approximate index, which lies in a file beside the database."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from reelvec.io.writing import file_sha256

INDEX_SETTING = "search_index"
INDEX_FILE = "search-{}.faiss"
INDEX_FILES = INDEX_FILE.format("[0-9a-f]" * 32)  # the folder may hold files of the user's too


@dataclass(frozen=True)
class IndexRecord:
    """It holds the windows up to the id `covers`. `probes` and `recall` are by kind of query.

    A query whose tenth hit scores less than `near_score` lies far from all, as a text does.
    """

    file: str
    size: int
    sha256: str
    kind: str
    covers: int
    rows: int
    near_score: float
    trained_on: int
    probes: dict[str, int]
    recall: dict[str, float]
    mtime_ns: int = 0
    head_size: int = 0
    head_hash: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "IndexRecord | None":
        """The index is derived, so a record that cannot be read is as good as none."""
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError):
            return None

    def path(self, folder: Path) -> Path:
        return folder / Path(self.file).name

    def is_whole(self, folder: Path, by_hash: bool = False) -> bool:
        """Unless `by_hash`, a file with its old time is read only as far as every search needs."""
        try:
            status = (path := self.path(folder)).stat()
            if by_hash or status.st_mtime_ns != self.mtime_ns:
                return file_sha256(path) == self.sha256
            return status.st_size == self.size and hash_head(path, self.head_size) == self.head_hash
        except OSError:
            return False

    def complaint(self, folder: Path) -> str:
        return (
            f"the search index {self.path(folder)} is missing or damaged, so searches are slower; "
            "`reelvec store repair` rebuilds it"
        )

    def describe(self) -> str:
        measured = (f"{self.recall[k]:.3f} for {k}s at {self.probes[k]} lists" for k in self.recall)
        return f"{self.kind} over {self.rows} windows; recall@10 {', '.join(measured)}"


def hash_head(path: Path, size: int) -> str:
    with path.open("rb") as file:
        return xxh3_64_hexdigest(file.read(size))
