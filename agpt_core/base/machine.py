"""This machine's cores, memory and disks, within the cgroup limits of a container or a job."""

import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from agpt_core.base.errors import InputError

MEMBERSHIPS = Path("/proc/self/cgroup")
_STATUS = Path("/proc/self/status")
ROOT = Path("/sys/fs/cgroup")
_NETWORK_DISK = re.compile(
    r"(fuse\.)?(nfs|cifs|smb|afs|lustre|gpfs|beegfs|ceph|panfs|weka|gluster|ssh)"
)
_WAIT_SECONDS = 120
_CACHE_MB = 10_000


class MemoryLimit(NamedTuple):
    total: int
    free: int
    cgroup: Path


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    file_cache: tuple[str, str]
    """Keys of `memory.stat` for the page cache, which counts as usage but is reclaimable."""


_CGROUP_V1 = _MemoryFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply.

    cgroup v2 has one hierarchy, and v1 one for each controller. Some of the folders may not exist,
    since a container sees its own cgroup at the root.
    """
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text(encoding="utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(group.lstrip("/"))
                yield from (ROOT / controllers / each for each in (own, *own.parents))


def _core_limits() -> Iterator[tuple[Path, int]]:
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version's file, or "max"
                words = b" ".join((group / name).read_bytes() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield group, math.ceil(quota / period)


def _memory_limits() -> Iterator[MemoryLimit]:
    for group in _cgroups("memory"):
        for files in (_CGROUP_V2, _CGROUP_V1):
            with suppress(OSError, ValueError):  # the other cgroup version's file, or "max"
                total = int((group / files.limit).read_bytes())
                yield MemoryLimit(total, total - _memory_in_use(group, files), group)


def _memory_in_use(group: Path, files: _MemoryFiles) -> int:
    with suppress(OSError):  # a sandbox may show the limit alone
        lines = (group / "memory.stat").read_text(encoding="utf-8").splitlines()
        cached = sum(int(size) for name, size in map(str.split, lines) if name in files.file_cache)
        return int((group / files.usage).read_bytes()) - cached
    return 0


def _positive_variable(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and not (value.isdecimal() and int(value) > 0):
        raise InputError(f"{variable} is {value!r}.", "Set it to a whole number above 0.")
    return int(value) if value else None


def allowed_cpus() -> set[int]:
    """The process's CPU affinity."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """`AGPT_CORES`, or else what the process's affinity and its container or job allow."""
    quotas = (quota for _, quota in _core_limits())
    return _positive_variable("AGPT_CORES") or min([len(allowed_cpus()), *quotas])


def limiting_cgroups() -> str:
    """Identifies the cgroups that limit this process. By inode, since containers' paths repeat."""
    physical = psutil.virtual_memory().total
    groups = [limit.cgroup for limit in _memory_limits() if limit.total < physical]
    groups += [group for group, _ in _core_limits()]
    return " ".join(str(group.stat().st_ino) for group in groups)


def inherited_state() -> list[object]:
    """What a child inherits besides its variables, and which shell or job it belongs to."""
    state: list[object] = [os.getppid(), psutil.Process().nice(), sorted(allowed_cpus())]
    if sys.platform != "win32":
        import resource

        limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
        state += [os.getsid(0), *map(resource.getrlimit, limits)]
    with suppress(OSError):
        state += [MEMBERSHIPS.read_bytes(), re.findall(rb"Umask.*", _STATUS.read_bytes())]
    return state


def total_memory() -> int:
    """In bytes: `AGPT_MEMORY_MB`, or else the machine's, its container's or its job's."""
    total = min([psutil.virtual_memory().total, *(limit.total for limit in _memory_limits())])
    return (_positive_variable("AGPT_MEMORY_MB") or 0) * 10**6 or total


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *(limit.free for limit in _memory_limits())])


def memory_timeout() -> int:
    """How many seconds a run waits for memory that other programs hold."""
    return _positive_variable("AGPT_WAIT_SECONDS") or _WAIT_SECONDS


def cache_limit() -> int:
    """The most that the cache keeps, in bytes."""
    return (_positive_variable("AGPT_CACHE_MB") or _CACHE_MB) * 10**6


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak_resident_mb() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    # On Linux, getrusage would give the peak of the process that started this one, if higher.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes()):
            return int(found[1]) * 1024 / 1e6
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def reset_peak_resident() -> None:
    """Start `peak_resident_mb` again from the current use. Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_bytes(b"5")


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def cpu_has_bfloat16() -> bool:
    """For estimates, which must not load numba. Only Linux says."""
    with suppress(OSError):
        return b"avx512_bf16" in Path("/proc/cpuinfo").read_bytes()
    return False


def this_host() -> str:
    return platform.node()


def is_on_network(folder: Path) -> bool:
    folder = folder.resolve()
    if folder.drive.startswith("\\\\"):  # on Windows, a mapped drive resolves to its server's name
        return True
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts and _NETWORK_DISK.match(mounts[-1].fstype))
