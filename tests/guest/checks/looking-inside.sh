# The trace and the counters work on a device that the real mlx5_ib drives.
# devices: pci-roce
# kernels: 6.12

BAREVERBS_TRACE=run.trace bareverbs bench write-bw -n 100 -s 8 --warm-up 0 \
    -W port_xmit_packets,hw_counters/rx_write_requests > bench.out
expect 'port_xmit_packets \+[1-9][0-9]{2}\b' bench.out
expect 'rx_write_requests \+[1-9][0-9]{2}\b' bench.out

bareverbs trace run.trace > trace.out
[ "$(grep -c 'RDMA_WRITE of 8 bytes' trace.out)" -ge 100 ] || fail "the trace lacks writes: $(head trace.out)"
expect 'RDMA_WRITE in WQE [0-9]+ of queue pair 0x[0-9a-f]+ succeeded' trace.out

bareverbs counters > counters.out
expect 'hw_counters/rx_write_requests +[1-9]' counters.out
