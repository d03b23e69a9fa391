# We are the client and the server of stock rping, which verifies the data.
# devices: pci-roce rxe
# kernels: 6.12
# programs: rping_peer

pair "rping -s -a $ADDRESS -C 10 -V -v" "rping_peer client $ADDRESS:7174 10"
expect '10 rounds verified' client.out
expect 'rdma-ping-9' server.out

pair "rping_peer server $ADDRESS:7174" "rping -c -a $ADDRESS -C 10 -S 5000 -V -v"
expect '10 rounds served' server.out
expect 'rdma-ping-9' client.out
if grep -i mismatch client.out; then fail "stock rping has received other bytes"; fi
