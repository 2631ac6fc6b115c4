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

attempt() {
    local state=''
    $dry_run || state=$(tpu describe "$name" "--format=value(state)" 2>/dev/null) || true
    if [[ $state == PREEMPTED ]]; then
        tpu delete "$name" || return 1
    fi
    if [[ $state == PREEMPTED || -z $state ]]; then
        tpu create "$name" "--accelerator-type=$type" "--version=$runtime" --spot || return 1
    fi
    tpu scp "$scratch/mmpo_jax.tar" "$name:" --worker=all || return 1
    tpu ssh "$name" --worker=all "--command=$install" || return 1
    tpu ssh "$name" --worker=all "--command=$start"
}

attempt_or_pause() {
    attempt && return
    local status=$?
    ((status == 2 || status == 130)) || sleep 60 # for the other hosts to end, or capacity to return
    return $status
}

until_done attempt_or_pause
