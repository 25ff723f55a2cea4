import pytest

from reelvec_bench.fixtures.servers import MockServer
from support.products import gives_its_number, write_products


@pytest.fixture
def server():
    """A mock chat server on loopback. A test may set its `answer`, and read its `requests`."""
    with MockServer(gives_its_number) as server:
        yield server


@pytest.fixture
def products(tmp_path):
    """A folder of the products P0, P1 and P2, which have two images each."""
    return write_products(tmp_path / "products", 3)
