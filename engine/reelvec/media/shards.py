"""One of several machines' shares of the same files."""

import hashlib
import os
import re
from dataclasses import dataclass

from reelvec.errors import InputError
from reelvec.media.files import Listing


@dataclass(frozen=True)
class Shard:
    """A path decides its shard, so no file changes hands when others come or go."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Number them from 0 or from 1, as the job array does: n/n is 0/n."""
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or not 0 <= int(found[1]) <= int(found[2]) > 0:
            raise InputError(f"cannot read the shard {text!r}: give i/n, such as 3/8")
        return cls(int(found[1]) % int(found[2]), int(found[2]))

    def __contains__(self, path: str) -> bool:
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).digest()
        return int.from_bytes(digest) % self.count == self.number

    def of(self, listing: Listing) -> Listing:
        return Listing(
            {path: stamp for path, stamp in listing.files.items() if path in self},
            [path for path in listing.order if path in self],
            [failure for failure in listing.failed if failure.path in self],
            passed_over={path: kind for path, kind in listing.passed_over.items() if path in self},
        )
