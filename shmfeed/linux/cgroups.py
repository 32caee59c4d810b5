"""The memory and cores that this process may use, under control groups of version 1, version 2 or both."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from shmfeed.linux.mounts import mounts

MEMBERSHIPS = Path("/proc/self/cgroup")
USUAL_FOLDER = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The least of the cores that this process may run on, and of any quota rounded up."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        # No quota is written as "max" or as -1.
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(min(limits), 1)


def memory_limit() -> int:
    """The least of the machine's memory and the limits of a job or container."""
    limits = []
    for group in _groups("memory"):
        limits += _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        # Version 1 also reports the limit of parents that a container cannot see.
        statistics = _words(group / "memory.stat")
        if "hierarchical_memory_limit" in statistics:
            limits.append(statistics[statistics.index("hierarchical_memory_limit") + 1])
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def _groups(controller: str) -> set[Path]:
    """The folders of this process's own group and of the groups above it."""
    folders: set[Path] = set()
    for line in _text(MEMBERSHIPS).splitlines():
        _, controllers, own = line.split(":", 2)
        # The line of version 2 names no controllers.
        if controllers and controller not in controllers.split(","):
            continue
        for point, root in _mount_points(controllers, controller):
            # A container mounts only a part of the tree, whose top is often its own group.
            if PurePosixPath(own).is_relative_to(root):
                inside = PurePosixPath(own).relative_to(root)
                folders.update(point / group for group in (inside, *inside.parents))
    return folders


def _mount_points(controllers: str, controller: str) -> Iterator[tuple[Path, str]]:
    """Where a tree of groups may be found, and which of its groups is at the top there."""
    for mount in mounts():
        if (mount.kind == "cgroup" and controller in mount.options) if controllers else mount.kind == "cgroup2":
            yield Path(mount.point), mount.root
    # Some sandboxes show the files and list no mount for them.
    yield USUAL_FOLDER / (controller if controllers else ""), "/"


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
