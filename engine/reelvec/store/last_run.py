"""When `index` last went over the same paths. An unchanged file's own row does not say."""

import json
from collections.abc import Iterable

from xxhash import xxh3_128_hexdigest

from reelvec.media.discovery import Shard
from reelvec.store.writer import StoreWriter

_SETTING = "last_run"


class LastRun:
    """`started_ns` is 0 if the latest finished run was over other paths, or another shard."""

    def __init__(self, store: StoreWriter, paths: Iterable[str], shard: Shard | None) -> None:
        self._store = store
        share = shard and (shard.number, shard.count)
        self._scope = xxh3_128_hexdigest(json.dumps([sorted(paths), share]).encode())
        scope, _, started_ns = (store.setting(_SETTING) or "").partition(" ")
        self.started_ns = int(started_ns) if scope == self._scope else 0

    def renew(self) -> None:
        """Make the present run the last."""
        self._store.put_setting(_SETTING, f"{self._scope} {self._store.started_ns}")
