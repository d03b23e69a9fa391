# Debian's rdma-core and perftest, with nothing of ours in the guest, move data through our PCI model.
# devices: pci-roce pci-ib
# kernels: 6.12

pingpong() {
    pair "$* -c -n 50 -g $GID_INDEX" "$* -c -n 50 -g $GID_INDEX $ADDRESS"
    # These tools print a mismatch, and still exit with 0.
    if grep 'invalid data' server.out client.out; then fail "$1 has received other bytes"; fi
}

pingpong ibv_rc_pingpong
pingpong ibv_rc_pingpong -e -s 65536
pingpong ibv_rc_pingpong -e -N -s 16
pingpong ibv_uc_pingpong -e
pingpong ibv_ud_pingpong -e
pingpong ibv_srq_pingpong -e -q 4

for tool in ib_send_bw ib_write_bw ib_read_bw ib_atomic_bw; do
    pair "$tool -F -n 200 -x $GID_INDEX" "$tool -F -n 200 -x $GID_INDEX $ADDRESS"
done

if [ "$DEVICE" = pci-roce ]; then
    pair "rping -s -a $ADDRESS -C 10 -V" "rping -c -a $ADDRESS -C 10 -V -v"
    expect 'rdma-ping-9' client.out
    pair "ucmatose -b $ADDRESS" "ucmatose -s $ADDRESS"
fi
