"""How many cores this process may use, which on a cluster is far fewer than the machine has."""

import os


def usable_cores() -> int:
    """The least of the affinity mask, a container's quota and SLURM's allotment, which not every cluster enforces."""
    from joblib import cpu_count

    allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(cpu_count(), int(allotted)) if allotted.isdigit() else cpu_count()


def threads_for_each(processes: int) -> str:
    """The value of OMP_NUM_THREADS for processes that share these cores. The user's own holds."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // processes))
