import pytest

from gpu_check import read_cases


@pytest.mark.parametrize(
    ("case", "state", "absent"),
    [
        ('<skipped message="absent: faiss-gpu"/>', "passed", ["faiss-gpu"]),
        ('<skipped message="no GPU"/>', "failed", []),
        ('<failure message="absent: of mind"/>', "failed", []),
    ],
)
def test_only_an_absent_backend_may_be_skipped(case, state, absent, tmp_path):
    (tmp_path / "a.xml").write_text(f"<a><testcase/><testcase>{case}</testcase></a>")
    result = read_cases(tmp_path / "a.xml", "passed")
    assert (result["state"], result["absent"], result["passed"]) == (state, absent, 1)
