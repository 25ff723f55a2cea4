"""The keys under which the suite keeps its work on a video."""

import hashlib

from reelvec.io.cache import ResultCache
from reelvec.media import CURRENT_REVISION, FIRST_REVISION
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp


class ContentKeys:
    """A key stands for a file's bytes and for the revision of the readers that shows them so.

    Frame vectors, times, answers and captions therefore last until the file's pictures change.
    """

    def __init__(self, memo: ResultCache) -> None:
        self._memo = memo
        self._decoder = Decoder()

    def close(self) -> None:
        self._decoder.close()

    def of_new_file(self, digest: bytes) -> bytes:
        """Return the key of a file that was hashed just now."""
        return self._recall(digest) or self._settle(digest, CURRENT_REVISION)

    def of_known_file(self, digest: bytes, path: str, stamp: Stamp) -> bytes:
        """Return the key of a file that an earlier run read, perhaps with earlier readers."""
        return self._recall(digest) or self._settle(digest, self._decoder.revision(path, stamp))

    def _recall(self, digest: bytes) -> bytes | None:
        key: bytes | None = self._memo.get("content", CURRENT_REVISION, digest)
        return key

    def _settle(self, digest: bytes, revision: int) -> bytes:
        key = digest
        if revision != FIRST_REVISION:
            key = hashlib.sha256(b"%b revision %d" % (digest, revision)).digest()
        self._memo.put(key, "content", CURRENT_REVISION, digest)
        return key
