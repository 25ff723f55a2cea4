"""The count of usable cores heeds a container's CPU quota."""

from reelvec.system import cgroup_quotas


def test_cgroup_quotas_are_read_at_every_level(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod/cpu.max").write_text("250000 100000\n")
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    assert cgroup_quotas(tmp_path / "membership", tmp_path) == [3]
