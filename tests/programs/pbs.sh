#!/bin/sh
# Stands in for PBS's commands, by the name that it is called. Its jobs are processes of this host.
eval "last=\${$#}"
id=${last%.server}
case ${0##*/} in
qsub)
    [ ! -e refuse ] || { echo "qsub: Unknown queue" >&2; exit 170; }
    echo "$*" >> submitted
    cat > "script-$$"
    setsid sh "script-$$" > "log-$$" 2>&1 < /dev/null &
    echo "$!.server"
    ;;
qstat)
    grep -qs '^State:.[^Z]' "/proc/$id/status" || { echo "qstat: $last Job has finished, use -x or -H" >&2; exit 35; }
    printf 'Job Id: %s\n    job_state = R\n' "$last"
    ;;
qdel)
    kill "$id"
    ;;
pbsdsh)
    echo "$2" >> nodes-used
    shift 3
    exec env -i TMPDIR="$TMPDIR" XDG_CACHE_HOME="$XDG_CACHE_HOME" "$@"
    ;;
esac
