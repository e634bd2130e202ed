#!/bin/sh
# Starts a Slurm of three nodes with a core each, in this directory. SLURM_CONF names its slurm.conf.
set -eu
here=$PWD
mkdir -m 755 slurm
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$here/slurm/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=$here/slurm/state
SlurmctldPidFile=$here/slurm/controller.pid
SlurmctldLogFile=$here/slurm/controller.log
SlurmdSpoolDir=$here/slurm/%n
SlurmdPidFile=$here/slurm/%n.pid
SlurmdLogFile=$here/slurm/%n.log
NodeName=node[1-3] NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=1
PartitionName=all Nodes=ALL Default=YES
END
(umask 077 && head -c 128 /dev/urandom > slurm/munge.key)
munged --force --key-file="$here/slurm/munge.key" --socket="$here/slurm/munge.socket" \
    --pid-file="$here/slurm/munge.pid" --log-file="$here/slurm/munge.log" --seed-file="$here/slurm/munge.seed"
slurmctld
for node in node1 node2 node3; do
    slurmd -N $node
done
