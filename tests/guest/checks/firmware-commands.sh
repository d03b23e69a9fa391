# For the same steps, the kernel gives the firmware the same commands for us as for libmlx5, field by field.
# devices: pci-roce pci-ib
# programs: bareverbs_peer libibverbs_peer bareverbs_objects libibverbs_objects

# fields_of COMMAND...: runs a program that talks to itself, and prints the fields of the commands that it causes.
fields_of() {
    local start
    start=$(stat -c %s /logs/model.log)
    "$@" <> lines >&0
    wait_until eval "tail -c +$((start + 1)) /logs/model.log | tee run.log | grep -c '^command DESTROY_UCTX' > /dev/null"
    awk -f /inside/commands.awk run.log
}

# compare THEIRS OURS: the differences must be exactly those on standard input. The model logs no field that is 0.
compare() {
    grep '^[A-Z0-9]' | sort > justified
    awk '{ field = $1 " " $2; fields[field]; if (NR == FNR) theirs[field] = $3; else ours[field] = $3 }
        END {
            for (field in fields)
                if (theirs[field] != ours[field])
                    print field, "libmlx5=" (theirs[field] == "" ? 0 : theirs[field]), "ours=" (ours[field] == "" ? 0 : ours[field])
        }' "$1" "$2" | sort > found
    diff -U0 justified found || fail "lines with + are not justified, and those with - no longer occur"
    echo "$(wc -l < "$1") fields of $(grep -c ' status ' "$1") commands compared, $(wc -l < found) justified differences"
}

mkfifo lines
fields_of libibverbs_peer "$GID_INDEX" > theirs
fields_of bareverbs_peer > ours
expect '^RTR2RTS_QP/QP1 qp.next_send_psn 0xfffffa$' theirs ours
compare theirs ours <<'END'
# libmlx5 reads the general capabilities when it opens a device. We read them when `Devx::capabilities` is called.
QUERY_HCA_CAP/- op_mod libmlx5=0x1 ours=0
QUERY_HCA_CAP/- status libmlx5=OK ours=0

# libmlx5 turns scatter to CQE on, and copies small messages out of the CQE while it polls. We leave that to
# `QpOptions::scatter_to_cqe`, since the CPU cannot write every kind of memory.
CREATE_QP/QP1 qp.cs_res libmlx5=0x1 ours=0

# libmlx5 sizes every slot for a memory window's bind as well: 16 slots of 5 blocks, rounded up. Our 16 need 2 each.
CREATE_QP/QP1 qp.log_sq_size libmlx5=0x7 ours=0x5
END

fields_of libibverbs_objects "$GID_INDEX" > theirs
fields_of bareverbs_objects > ours
expect '^CREATE_DCT/DCT1 status OK$' theirs ours
compare theirs ours <<'END'
# libmlx5 reads the general capabilities when it opens a device. We read them when `Devx::capabilities` is called.
QUERY_HCA_CAP/- op_mod libmlx5=0x1 ours=0
QUERY_HCA_CAP/- status libmlx5=OK ours=0

# The user index is the provider's own name for a queue pair, which CQEs repeat. Ours count in the second byte.
CREATE_QP/QP2 qp.user_index libmlx5=0x1 ours=0x100
CREATE_QP/QP3 qp.user_index libmlx5=0x2 ours=0x200
CREATE_QP/QP4 qp.user_index libmlx5=0x3 ours=0x300
CREATE_DCT/DCT1 dct.user_index libmlx5=0x4 ours=0x400

# Before a queue pair on a shared receive queue goes, we drain it through the error state. The C program just ends.
2ERR_QP/QP1 status libmlx5=0 ours=OK

# libmlx5 sizes a DC initiator's slots for a window's bind too. Ours cannot bind.
CREATE_QP/QP4 qp.log_sq_size libmlx5=0x7 ours=0x6

# libmlx5 doubles a shared queue, to let an entry that a page fault has aborted rest before it is used again. We report
# such a receive as failed.
CREATE_RMP/RMP1 wq.log_wq_sz libmlx5=0x6 ours=0x5
END
