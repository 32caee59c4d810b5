"""The limits of control groups, from made-up copies of the kernel's files."""

import os

import pytest

from shmfeed.linux import cgroups, mounts

GIB = 1 << 30
UNLIMITED = 9223372036854771712


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """The memory and cores that are found, on a machine of 64 cores."""

    def find(memberships, mounted, files):
        top = tmp_path / "control groups"
        for name, value in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")
        escaped = str(top).replace(" ", r"\040")
        lines = [f"3 2 0:9 {root} {escaped}/{point} rw shared:1 - {kind}\n" for root, point, kind in mounted]
        (tmp_path / "mountinfo").write_text("".join(lines))
        (tmp_path / "cgroup").write_text(memberships)
        monkeypatch.setattr(mounts, "TABLE", tmp_path / "mountinfo")
        monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "cgroup")
        monkeypatch.setattr(cgroups, "USUAL_FOLDER", tmp_path / "absent" if mounted else top)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
        return cgroups.memory_limit(), cgroups.usable_cores()

    return find


@pytest.mark.parametrize(
    ("own", "root", "limited"),
    [
        ("/slurm/job/step", "/", "slurm/job/step"),
        ("/slurm/job/step", "/", "slurm/job"),
        ("/docker/abc", "/docker/abc", "."),
        ("/docker/abc/job", "/docker/abc", "job"),
        ("/", "/", "."),
        ("/pods.slice/pod:containerd:abc", "/", "pods.slice/pod:containerd:abc"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_is_found_on_the_own_group_on_a_parent_and_in_a_container(limits, version, own, root, limited):
    if version == 1:
        memberships = f"5:cpuset:/other\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/\n"
        mounted = [(root, "mem", "cgroup cgroup rw,memory"), (root, "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct")]
        files = {
            "mem/memory.limit_in_bytes": UNLIMITED,
            "mem/other/memory.limit_in_bytes": 1,
            f"mem/{limited}/memory.limit_in_bytes": GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            f"cpu,cpuacct/{limited}/cpu.cfs_quota_us": 125_000,
            f"cpu,cpuacct/{limited}/cpu.cfs_period_us": 50_000,
        }
    else:
        memberships, mounted = f"0::{own}\n", [(root, "all", "cgroup2 cgroup2 rw")]
        files = {"all/memory.max": "max", "all/cpu.max": "max 100000"}
        files |= {f"all/{limited}/memory.max": GIB, f"all/{limited}/cpu.max": "125000 50000"}
    assert limits(memberships, mounted, files) == (GIB, 3)


def test_the_limit_of_a_parent_that_a_container_cannot_see_counts(limits):
    files = {"mem/memory.limit_in_bytes": UNLIMITED, "mem/memory.stat": f"rss 5\nhierarchical_memory_limit {GIB}"}
    assert limits("4:memory:/pod/abc\n", [("/pod/abc", "mem", "cgroup cgroup rw,memory")], files) == (GIB, 64)


def test_groups_are_found_in_their_usual_place_where_no_mount_is_listed(limits):
    assert limits("4:memory:/job\n0::/job\n", [], {"memory/job/memory.limit_in_bytes": GIB, "cpu.max": "1 2"}) == (
        GIB,
        1,
    )


def test_with_no_groups_the_machine_is_the_limit(limits):
    assert limits("", [], {}) == (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 64)
