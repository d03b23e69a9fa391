# Stock libmlx5 uses the features of our PCI model that its defaults leave alone.
# devices: pci-roce pci-ib
# kernels: 6.12

both() { pair "$*" "$* $ADDRESS"; }
counter() { cat "/sys/class/infiniband/$BAREVERBS_DEVICE/ports/1/$1"; }

packets=$(counter counters/port_xmit_packets) reads=$(counter hw_counters/rx_read_requests)
both "ib_write_bw -c DC -F -n 50 -s 4096 -x $GID_INDEX"
both "ib_read_bw -c DC -F -n 50 -s 4096 -x $GID_INDEX"
[ "$(counter counters/port_xmit_packets)" -ge $((packets + 100)) ] || fail "the packets have not been counted"
[ "$(counter hw_counters/rx_read_requests)" -ge $((reads + 50)) ] || fail "the reads have not been counted"
expect 'DRAIN_DCT .*-> OK' /logs/model.log

# In entries of 128 bytes, a message of 60 arrives inside its CQE.
both "env MLX5_CQE_SIZE=128 ibv_rc_pingpong -c -n 20 -s 60 -g $GID_INDEX"
if grep 'invalid data' server.out client.out; then fail "other bytes have arrived in a CQE"; fi
expect 'CREATE_QP .*qp.cs_res=0x2' /logs/model.log

both "ibv_rc_pingpong -t -n 20 -g $GID_INDEX"
expect 'Min receive completion clock cycles = [1-9]' server.out client.out
