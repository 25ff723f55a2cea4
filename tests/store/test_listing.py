import numpy as np
import pytest

from reelvec import InputError, maintenance
from reelvec.store.filters import check_prefix
from reelvec.store.reader import snapshot
from reelvec_bench.benchmarks.search import write_parquet


def test_the_start_of_an_imported_id_is_no_relative_path(engine, videos, tiny, tmp_path):
    file = write_parquet(tmp_path / "v.parquet", iter([np.eye(24, dtype=np.float32)]), 0)
    maintenance.import_vectors(engine.store, file, tiny)
    with snapshot(engine.store) as reader:
        check_prefix(reader, "videos/")
    engine.index(videos)
    with snapshot(engine.store) as reader:
        check_prefix(reader, "v1")
        with pytest.raises(InputError, match="is relative"):
            check_prefix(reader, "videos/")
