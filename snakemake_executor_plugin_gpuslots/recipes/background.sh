# These functions make the failure of a line's background job count. Bash's own `wait` hides it.

# Bash drops a job from its list soon after its end, and then tells the exit code only to one who has the PID.
# So the line calls this after each `&`.
_gpuslots_started() {
    _gpuslots_shell_of[$!]=$BASHPID
}

# Wait for the jobs with these PIDs, and fail if one has. The first argument is one more code to pardon.
_gpuslots_await() {
    local pid code failure=0
    for pid in "${@:2}"; do
        builtin wait "$pid" 2> /dev/null && code=0 || code=$?
        case $code in
            0 | 129 | 130 | 141 | 143 | "$1") ;;  # HUP, INT, PIPE and TERM are how a line ends its servers.
            # Bash gives this code for a missing program, but also for a job of another shell.
            127) [[ ${_gpuslots_shell_of[pid]-} != "$BASHPID" ]] || failure=$code ;;
            *) failure=$code ;;
        esac
        unset "_gpuslots_shell_of[$pid]"
    done
    ((failure == 0)) || echo "gpuslots: a job in the background failed with exit code $failure." >&2
    return $failure
}

wait() {
    local pid code newest=
    [[ ${!:-} = "${_gpuslots_newest-}" ]] || newest=$!
    _gpuslots_newest=${!:-}
    if (($# == 0)); then
        # The jobs that a sourced script has started are not in our list.
        _gpuslots_await 0 "${!_gpuslots_shell_of[@]}" $(jobs -p) $newest && builtin wait
        return
    fi
    builtin wait "$@" && return || code=$?
    # The line has now heard of this failure. If it goes on, we must not bring that up again.
    for pid in "${!_gpuslots_shell_of[@]}"; do
        if [[ $1 = [-%]* || " $* " = *" $pid "* ]] && ! kill -0 "$pid" 2> /dev/null; then
            unset "_gpuslots_shell_of[$pid]"
        fi
    done
    return $code
}

# At its end, a line that has succeeded answers for `all` its jobs, or for those that have `ended`.
# This is no EXIT trap, since with one bash may lose the TERM of a `kill` that closely follows its `&`.
_gpuslots_end() {
    local code=$? which=$1 pid pids=
    ((code == 0)) || return $code
    [[ -z $(trap -p EXIT) ]] || which=ended  # The line's own trap may be what ends its server.
    for pid in "${!_gpuslots_shell_of[@]}"; do
        if [[ $which = all ]] || ! kill -0 "$pid" 2> /dev/null; then
            pids+=" $pid"
        fi
    done
    _gpuslots_await "$2" $pids
}
