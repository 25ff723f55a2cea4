"""How `make gpu-check` reads the results of its tests."""

import pytest

from gpu_check import read_cases


@pytest.mark.parametrize(
    ("outcome", "state", "absent"),
    [
        ('<skipped message="absent: faiss-cpu"/>', "passed", ["faiss-cpu"]),
        ('<skipped message="no GPU"/>', "failed", []),
        ('<failure message="absent: of mind"/>', "failed", []),
    ],
)
def test_only_an_absent_backend_may_be_skipped(outcome, state, absent, tmp_path):
    file = tmp_path / "tests.xml"
    file.write_text(f"<suite><testcase/><testcase>{outcome}</testcase></suite>")
    result = read_cases(file, "passed")
    assert result["state"] == state
    assert result["absent"] == absent
    assert result["passed"] == 1
