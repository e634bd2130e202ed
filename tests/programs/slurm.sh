#!/bin/sh
# Stands in for sbatch, squeue and scancel, for one job that waits for ever on the cluster `far`.
echo "${0##*/} $*" >> asked
case "${0##*/} $* ${SQUEUE_STATES:-all}" in
    sbatch*) echo '7;far' ;;
    squeue*--clusters=far*all) printf 'CLUSTER: far\n7\n' ;;
esac
