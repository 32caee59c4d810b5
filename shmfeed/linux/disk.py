"""What Linux tells of the page cache and of mappings. Elsewhere each call does nothing, or says that it cannot tell."""

import os
import resource
import sys

# The kernel cuts a hint short at the device's read-ahead size, which is often this.
MAX_HINT = 128 << 10
# A private mapping is charged in full without this flag, which fails for files larger than RAM.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def activity() -> int:
    """Grows when this thread reads from storage, or waits for it."""
    if not hasattr(resource, "RUSAGE_THREAD"):
        return 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw


def will_need(descriptor: int, start: int, end: int) -> None:
    """Have the kernel start reading those bytes."""
    if hasattr(os, "posix_fadvise"):
        for low in range(start, end, MAX_HINT):
            os.posix_fadvise(descriptor, low, min(end - low, MAX_HINT), os.POSIX_FADV_WILLNEED)


def has_private_pages(address: int) -> bool | None:
    """Whether the private mapping at this address has been written to, or None if the system does not tell."""
    inside = False
    try:
        with open("/proc/self/smaps", "rb") as smaps:
            for line in smaps:
                name, value = line.split()[:2]
                if not name.endswith(b":"):
                    low, high = (int(end, 16) for end in name.split(b"-"))
                    inside = low <= address < high
                elif inside and name == b"Anonymous:":
                    return int(value) > 0
    except OSError:
        return None
    return False
