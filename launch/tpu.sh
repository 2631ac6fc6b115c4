#!/usr/bin/env bash
# Runs a command on every host of a Cloud TPU slice, from this checkout's last commit. It creates the slice as a spot
# one if there is none, and replaces it when it is pre-empted. The slice stays, and is billed, until you delete it.
#
#   launch/tpu.sh --name=NAME --zone=ZONE --type=v6e-64 --runtime=v2-alpha-tpuv6e [--restarts=10] [--dry-run] -- COMMAND...
#
# The project is gcloud's own. Give the command --workdir=gs://BUCKET/FOLDER, since a slice's disks go with it.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name='' zone='' type='' runtime=''
read_flags "name zone type runtime" "$@"
[[ $name && $zone && $type && $runtime ]] || refuse "give --name, --zone, --type and --runtime. See --help."
[[ ${command[*]} == *gs://* ]] || echo "warning: the command names no gs:// folder, so a pre-emption loses the run." >&2

tpu() {
    run gcloud compute tpus tpu-vm "$@" "--zone=$zone" --quiet
}

# The images' own Python may be older than 3.11, so uv brings one.
install='mkdir -p mmpo_jax && tar -xf mmpo_jax.tar -C mmpo_jax && cd mmpo_jax &&
{ test -d .venv || { python3 -m pip install --quiet --user uv && python3 -m uv venv --python 3.11 .venv; }; } &&
python3 -m uv pip install --quiet --python .venv --editable ".[tpu]"'
# ssh passes on no signal, so a process of an earlier try may still hold the chips.
start="cd mmpo_jax && source .venv/bin/activate && MMPO_COORDINATOR=tpu flock --nonblock --conflict-exit-code 75 .busy $(quoted "${command[@]}")"

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
run git -C "$(dirname "${BASH_SOURCE[0]}")/.." archive "--output=$scratch/mmpo_jax.tar" HEAD

# Asks the processes to save and end.
stop() {
    tpu ssh "$name" --worker=all "--command=pkill -TERM -f '[m]mpo_jax[.](train|evaluate|probe)'" || true
    exit 130
}
trap stop INT TERM

existed=false
attempt() {
    local state=''
    $dry_run || state=$(tpu describe "$name" "--format=value(state)" 2>/dev/null) || true
    if [[ $state == PREEMPTED ]]; then
        tpu delete "$name" || return 1
    fi
    if [[ $state == PREEMPTED || -z $state ]]; then
        until tpu create "$name" "--accelerator-type=$type" "--version=$runtime" --spot; do
            $existed || [[ $state ]] || refuse "the slice could not be created. Check the flags, or try again later."
            sleep 60 # for capacity to return
        done
    fi
    existed=true
    tpu scp "$scratch/mmpo_jax.tar" "$name:" --worker=all || return 1
    tpu ssh "$name" --worker=all "--command=$install" || return 1
    tpu ssh "$name" --worker=all "--command=$start"
}

attempt_or_pause() {
    attempt && return
    local status=$?
    ((status != 75)) || echo "An earlier command still runs on $name." >&2
    is_final "$status" || sleep 60 # for the other hosts to end
    return $status
}

until_done attempt_or_pause
