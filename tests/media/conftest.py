import pillow_heif
import pytest


@pytest.fixture(scope="session")
def heic_writer():
    """Let Pillow save and open HEIC. reelvec must read it without this."""
    pillow_heif.register_heif_opener()
