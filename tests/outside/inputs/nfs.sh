# Runs inside the machine that nfs.rs boots, where only /run can be written. It is given the directory
# of the programs in $programs, and that of the unpacked NFS server in $unpacked.
export PATH=$programs:/usr/bin:/bin:/usr/sbin:/sbin HOME=/run/home TMPDIR=/run/tmp CMDE_SCRATCH=/run/tmp
mkdir -p /run/{home,tmp,export,one,two} /var/lib/nfs/v4recovery
touch /var/lib/nfs/{etab,rmtab}

mount -t tmpfs tmpfs /run/export
mkdir -p /run/export/{with,without,scratch,journal,table,ledger/files}
mount -t nfsd nfsd /proc/fs/nfsd
# Delegations would hide from each mount that there is another.
echo 0 >/proc/sys/fs/leases-enable
(
    export PATH=$unpacked/usr/sbin:$unpacked/sbin:$PATH
    export LD_LIBRARY_PATH=$unpacked/usr/lib/x86_64-linux-gnu:$unpacked/lib/x86_64-linux-gnu
    exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check 127.0.0.1:/run/export
    rpc.mountd --no-nfs-version 2 --no-nfs-version 3
    rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10 4
)
# Each mount has a page cache of its own, as two hosts have.
for host in one two; do
    /run/busybox mount -t nfs4 -o vers=4.2,nosharecache,addr=127.0.0.1,clientaddr=127.0.0.1 127.0.0.1:/ /run/$host
done
# This waits out the server's grace period.
touch /run/one/served

tell() { printf '\nresult %s: %s\n' "$1" "$(paste -sd ' ')"; }
field() { cmde status --json "$job" | grep -m 1 "\"$1\"" | tr -dc 0-9; }
await() { until eval "$1" || [ -n "$(field exit_code)" ]; do sleep 0.5; done; }

cd
cmde local start cluster --executors 1 --slots 2 --timeout 60s --page off
export CMDE_CLUSTER=$HOME/cluster
stat -f -c %T /run/{one,two} | tell mounts

cmde run -n 2 nfs halves /run/{one,two,export}/with | tell halves
cmde run -n 2 --no-journal nfs halves /run/{one,two,export}/without | tell "halves with no journal"

touch begin
job=$(cmde submit --checkpoint-every 1s nfs scratch /run/one/scratch)
await 'cmde logs $job | grep -q ready'
rm begin
images=$(field checkpoints)
await '(($(field checkpoints) >= images + 2))'
cmde chaos --job "$job" kill:rank=0
await '(($(field restarts) > 0))'
touch go
cmde wait "$job"
# NFS removes the file a moment after its last close.
timeout 10 sh -c 'while ls -A /run/export/scratch | grep -q .; do sleep 0.2; done'
{ cmde logs "$job"; field restarts; echo; ls -A /run/export/scratch; } | tell "unlinked file"

# A run's state is on NFS. The other mount is refused meanwhile, and the run outlives SIGTERM and SIGKILL.
mkdir /run/one/ring
cd /run/one/ring
ring=(-n 2 scenes ring)
steps() { stat -c %s __pycache__/steps-0 2>/dev/null || echo 0; }
go_on() {
    before=$(steps)
    CMDE_CLUSTER= cmde run --state /run/one/state "${ring[@]}" >/dev/null &
    while kill -0 $! && (($(steps) < before + 20)); do sleep 0.2; done
}
{
    go_on
    CMDE_CLUSTER= cmde run --state /run/two/state "${ring[@]}" 2>&1 | grep -q 'another process'
    echo $((PIPESTATUS[0] + PIPESTATUS[1]))
    kill $!; wait $!; echo $?
    go_on
    kill -9 $!; wait $!; echo $?
    touch go
    CMDE_CLUSTER= cmde run --state /run/one/state "${ring[@]}" >~/ring.out; echo $?
    seq -f 'step %g' 0 $(($(wc -l <~/ring.out) - 1)) | cmp - ~/ring.out; echo $?
    stat -c %s __pycache__/starts-0
    [ -e /run/export/state/cluster/state.db-wal ] || echo no log
} | tell state

# The job's files and its journal are both on NFS.
with_kills() {
    cmde run -n 2 --journal /run/one/journal --checkpoint-every 1h --report ~/job.json \
        --chaos kill:rank=0@message=15,kill:rank=1@message=18 "$@"
}
kills() { grep -c '"fault-injected"' ~/job.json; }

cd /run/one/table
touch go
with_kills patterns append empty >/dev/null
{ echo $?; { echo header; seq -f 'task 0 step %g' 0 19; } | cmp - /run/export/table/table 2>&1; kills; } |
    tell "appends to one file"

mkdir -p ~/calm/files
touch {~/calm,/run/one/ledger}/gate-{0..3}
cd ~/calm
cmde run -n 2 --no-journal ledger plain >~/calm.out
cd /run/one/ledger
with_kills ledger plain >~/killed.out
{ echo $?; cmp ~/{calm,killed}.out 2>&1; diff -rq ~/calm/files /run/export/ledger/files; kills; } |
    tell "files of each rank"
