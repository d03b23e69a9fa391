# soft0 works between processes that may not trace each other, nor open each other's memory or descriptors.
# devices: rxe
# kernels: 6.12
# programs: rdmo_demo

export BAREVERBS_DEVICE=soft0
# Yama then keeps ptrace, process_vm_writev and pidfd_getfd for root. A program that its user cannot read is not
# dumpable, which closes its /proc/PID too.
trap "echo $(cat /proc/sys/kernel/yama/ptrace_scope) > /proc/sys/kernel/yama/ptrace_scope" EXIT
echo 2 > /proc/sys/kernel/yama/ptrace_scope
cp /programs/bareverbs /programs/rdmo_demo .
chmod 711 . bareverbs rdmo_demo

$ORDINARY_USER ./bareverbs bench --listen > server.out 2>&1 &
server=$!
wait_until is_listening
! $ORDINARY_USER timeout 5 strace -p $server 2> strace.out || fail "the server can be traced"
expect 'Operation not permitted' strace.out
! $ORDINARY_USER readlink /proc/$server/fd/0 || fail "the server's descriptors can be reached"

$ORDINARY_USER ./bareverbs bench write-bw 127.0.0.1 --verify -n 50 -s 8,1MiB
wait $server
$ORDINARY_USER ./bareverbs bench --verify -n 5 --json > tour.out 2> progress.out || { cat progress.out; fail "the tour"; }
expect '"test":"read-bw","device":"soft0".*"size_bytes":1048576.*"verified":true' tour.out
$ORDINARY_USER ./bareverbs bench rpc-bw --verify -n 20 -s 8,100000
$ORDINARY_USER ./rdmo_demo > demo.out
expect 'scatter verified' demo.out
