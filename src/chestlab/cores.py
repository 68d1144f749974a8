"""How many cores this process may use, which on a cluster is far fewer than the machine has."""

import os


def usable_cores() -> int:
    """Return the number of cores that the affinity mask, a container's quota and SLURM's allocation all allow.

    SLURM is asked separately because not every cluster enforces its allocation.
    """
    from joblib import cpu_count

    allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(cpu_count(), int(allotted)) if allotted.isdigit() else cpu_count()


def threads_for_each(processes: int) -> str:
    """Return the OMP_NUM_THREADS that shares the cores among `processes`, unless the user has set a value."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // processes))
