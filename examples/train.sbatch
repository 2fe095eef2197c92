#!/bin/bash
# Trains until the run is finished, over as many time limits as that takes:
#   sbatch --nodes=8 --ntasks-per-node=8 --gpus-per-node=8 examples/train.sbatch \
#     sft my_job.yml global_batch_size=128
# A node's tasks share its GPUs equally, so --ntasks-per-node=1 works too. The weights are sharded
# within each node; dcn_fsdp_parallelism shards them across nodes too. Give global_batch_size, and
# the trainer does the arithmetic.
#SBATCH --job-name=maxtext
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit every task gets SIGTERM, saves, and exits with 143.
#SBATCH --signal=TERM@300
set -euo pipefail

status=0
srun maxtext "$@" || status=$?
if [[ $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
