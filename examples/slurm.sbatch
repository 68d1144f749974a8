#!/bin/bash
# sbatch examples/slurm.sbatch tsrnet --data /data/sarscov2-ct --out runs/tsrnet
#SBATCH --job-name=chestlab
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# SLURM requeues a preempted job by itself; this does the same before the time limit.
# The requeued job runs the same command, and so resumes from the last checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# In the background, because bash runs a trap only between commands.
srun --kill-on-bad-exit chestlab run "$@" &
wait $!
