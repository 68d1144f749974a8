"""The peak memory of this process."""

from pathlib import Path


def peak_gb() -> float:
    """Not `ru_maxrss`: a new process inherits that from its parent."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9
