import pytest

from reelvec_bench.fixtures.servers import MockServer
from support.products import gives_its_number, write_products


@pytest.fixture
def server():
    with MockServer(gives_its_number) as server:
        yield server


@pytest.fixture
def products(tmp_path):
    return write_products(tmp_path / "products", 3)
