"""What `make extras-check` finds in the docs, and what it takes from pip's settings."""

import pytest

from extras_check import pip_settings_for_uv, sets_of_extras


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ('pip install ".[cpu]"   # or ".[gpu]"', {("cpu",), ("gpu",)}),
        ("pip install -e .[ray,cpu]", {("cpu", "ray")}),
        ("pip install 'reelvec[gpu, vllm] @ URL'", {("gpu", "vllm")}),
        ("with the `vllm`\nextra", {("vllm",)}),
        ("The `cpu`, `gpu` and `ray` extras", {("cpu",), ("gpu",), ("ray",)}),
        ("See [gpu](gpu.md), `hits[k]` and `reelvec` extract.", set()),
    ],
)
def test_extras_are_found_in_commands_and_in_prose(text, want):
    assert sets_of_extras(text) == want


def test_uv_gets_the_index_that_pip_would_use(tmp_path, monkeypatch):
    settings = tmp_path / "pip.conf"
    settings.write_text("[install]\nindex-url = file:///from-file\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    assert pip_settings_for_uv()["UV_DEFAULT_INDEX"] == "file:///from-file"
    monkeypatch.setenv("PIP_INDEX_URL", "file:///from-variable")
    assert pip_settings_for_uv()["UV_DEFAULT_INDEX"] == "file:///from-variable"
