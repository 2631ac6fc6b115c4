#!/usr/bin/env bash
# Runs a command as several processes on this machine, and starts them again if one dies.
#
#   launch/local.sh [--processes=2] [--gpus=0] [--port=29500] [--restarts=10] [--dry-run] -- COMMAND...
#
# --gpus is the number for each process. With 0 they run on the CPU.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

processes=2 gpus=0 port=29500
read_flags "processes gpus port" "$@"
need_positive processes port
[[ $gpus == 0 ]] || need_positive gpus

pids=() stopped=false
# The processes save before they end. A background process of a script ignores Ctrl-C until it trains.
trap 'stopped=true; kill -TERM "${pids[@]}" 2>/dev/null || true' INT TERM

attempt() {
    local index pid own status=0 words devices=JAX_PLATFORMS=cpu
    pids=()
    for ((index = 0; index < processes; index++)); do
        ((gpus == 0)) || devices=JAX_LOCAL_DEVICE_IDS=$(seq -s, $((index * gpus)) $(((index + 1) * gpus - 1)))
        words=(env "MMPO_COORDINATOR=127.0.0.1:$port" "MMPO_PROCESSES=$processes" "MMPO_PROCESS=$index" "$devices")
        if $dry_run; then
            run "${words[@]}" "${command[@]}"
        else
            "${words[@]}" "${command[@]}" &
            pids+=($!)
        fi
    done
    $dry_run && return
    for pid in "${pids[@]}"; do
        # A signal ends the wait, but not yet the process.
        while wait "$pid" && own=0 || own=$?; kill -0 "$pid" 2>/dev/null; do :; done
        ((own == 0 || status == 2)) || status=$own
    done
    $stopped && exit "$status"
    return "$status"
}

until_done attempt
