#!/usr/bin/env bash
# Trains on a Slurm cluster. Submit it from the repository's root, after scripts/setup.sh:
#   sbatch --nodes=4 scripts/slurm.sbatch recipe=2_7b_130k data.path=/videos run.dir=/runs/first
# Every node must see run.dir. The same command resumes the run.
#SBATCH --job-name=dsv_train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [ -z "${SLURM_JOB_ID:-}" ]; then
  echo "error: this is a Slurm job. Submit it: sbatch --nodes=N scripts/slurm.sbatch key=value ..." >&2
  exit 2
fi

# torchrun kills its ranks 30 s after Slurm's SIGTERM, too soon for a large checkpoint. So the run
# stops by itself, this many minutes before the job's end. A later override of yours wins.
limit=()
if [ -n "${SLURM_JOB_END_TIME:-}" ]; then
  left=$((SLURM_JOB_END_TIME - $(date +%s) - 60 * ${MARGIN_MINUTES:-15}))
  if [ "$left" -gt 0 ]; then
    limit=("trainer.max_hours=$(LC_ALL=C awk "BEGIN { print $left / 3600 }")")
  fi
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "${TORCHRUN:-.venv/bin/torchrun}" \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-gpu}" \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  -m dsv_train train ${limit[@]+"${limit[@]}"} "$@"
