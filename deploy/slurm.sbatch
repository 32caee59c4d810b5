#!/usr/bin/env bash
# One server and eight ranks on each node. Submit it from the folder that holds deploy/ and your code:
#
#   sbatch deploy/slurm.sbatch pipelines.py:train train.py
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
set -euo pipefail

pipeline=${1:?name the pipeline, such as pipelines.py:train}
shift
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The server runs inside the step, so it counts against the job's limits and ends with it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    deploy/torchrun.sh "$pipeline" --memory 4GiB -- \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:29500" \
    "$@"
