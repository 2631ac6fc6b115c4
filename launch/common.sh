# shellcheck shell=bash
# What the launchers share: their flags, quoting, and starting again after a failure.

dry_run=false restarts=10 command=()

refuse() {
    echo "error: $1" >&2
    exit 2
}

# read_flags 'NAME...' "$@" sets $NAME from --NAME=VALUE, and $command from all that follows `--`.
read_flags() {
    local known=" restarts $1 " flag
    shift
    while (($#)); do
        flag=${1%%=*} && flag=${flag#--}
        case $1 in
        --) shift && command=("$@") && break ;;
        --dry-run) dry_run=true ;;
        -h | --help) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit ;;
        --*=*) [[ $known == *" $flag "* ]] || refuse "there is no flag --$flag. See --help."
            printf -v "$flag" %s "${1#*=}" ;;
        *) refuse "cannot read $1. Write --FLAG=VALUE, and put -- before the command. See --help." ;;
        esac
        shift
    done
    ((${#command[@]})) || refuse "there is no command. End with: -- python -m mmpo_jax.train --config=..."
    [[ $restarts =~ ^(0|[1-9][0-9]*)$ ]] || refuse "--restarts is '$restarts'. Give a whole number."
}

need_positive() {
    local name
    for name; do
        [[ ${!name} =~ ^[1-9][0-9]*$ ]] || refuse "--$name is '${!name}'. Give a whole number above 0."
    done
}

# The words as one line that bash reads back as the same words.
quoted() {
    local line
    printf -v line '%q ' "$@"
    printf %s "${line% }"
}

run() {
    if $dry_run; then
        quoted "$@" && echo
    else
        "$@"
    fi
}

# The user's mistake, a command that cannot be run, or Ctrl-C. Any other failure may be a pre-emption.
is_final() {
    (($1 == 2 || $1 == 126 || $1 == 127 || $1 == 130))
}

until_done() {
    local status used
    for ((used = 0; ; used++)); do
        "$1" && return || status=$?
        if is_final "$status" || ((used >= restarts)); then exit "$status"; fi
        echo "The run ended with status $status. Restart $((used + 1)) of $restarts goes on from its last checkpoint." >&2
    done
}
