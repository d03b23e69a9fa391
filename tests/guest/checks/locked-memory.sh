# Under a 64 KiB limit, each refusal gives the limit, the size that was asked for, and the way to raise it.
# devices: pci-roce rxe
# programs: pin_memory
# expected-complaint: (rxe_reg_user_mr: returned|Unable to pin memory region) err = -12

# without_the_capability COMMAND: root is not bound by the limit until it gives up CAP_IPC_LOCK.
without_the_capability() { capsh --drop=cap_ipc_lock --shell=/busybox/sh -- -c "$1"; }

is_refused() {
    refuses without_the_capability "ulimit -l 64; pin_memory $1"
    expect "needs $2 bytes of locked memory.* may lock 65536 bytes.*ulimit -l" refusal.out
    without_the_capability "ulimit -l 16384; pin_memory $1"
}

without_the_capability 'ulimit -l 64; pin_memory region 4096'
is_refused 'region 1048576' 1048576
# Soft-RoCE's rings are the kernel's own memory, which does not count.
[ "$DEVICE" = rxe ] || is_refused 'completions 30000' 2097152
