#!/usr/bin/env bash
# Submits a command to Slurm, with one process for all GPUs of each node. The job queues itself again after a
# pre-emption, a failure or its time limit.
#
#   launch/slurm.sh [--nodes=1] [--gpus=8] [--time=24:00:00] [--port=29500] [--restarts=10] [--dry-run] -- COMMAND...
#
# The job inherits this folder and environment. Set SBATCH_PARTITION, SBATCH_ACCOUNT and the like as your site needs.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

nodes=1 gpus=8 time=24:00:00 port=29500
read_flags "nodes gpus time port" "$@"
need_positive nodes gpus port

job=$(
    cat <<JOB
#!/usr/bin/env bash
export MMPO_COORDINATOR="\$(scontrol show hostnames "\$SLURM_JOB_NODELIST" | head -n 1):$port" MMPO_PROCESSES=$nodes
trap : TERM  # so that this script outlives the processes, which save first
srun --wait=300 bash -c 'MMPO_PROCESS=\$SLURM_PROCID exec "\$@"' mmpo $(quoted "${command[@]}")
status=\$?
if ((status != 0 && status != 2 && status != 126 && status != 127 && \${SLURM_RESTART_COUNT:-0} < $restarts)); then
    # A job that was cancelled is no longer running, and stays cancelled.
    [[ \$(squeue --noheader --format=%T --jobs="\$SLURM_JOB_ID") == RUNNING ]] && scontrol requeue "\$SLURM_JOB_ID"
fi
exit \$status
JOB
)
submit=(sbatch --job-name=mmpo_jax "--nodes=$nodes" "--gpus-per-node=$gpus" --ntasks-per-node=1 --exclusive --mem=0
    "--time=$time" --requeue --signal=TERM@600 --open-mode=append)

if $dry_run; then
    printf "%s <<'JOB'\n%s\nJOB\n" "$(quoted "${submit[@]}")" "$job"
else
    "${submit[@]}" <<<"$job"
fi
