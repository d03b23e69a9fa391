# The defaults of the benchmarks and the examples need no privilege, and fit into 8 MiB of locked memory.
# devices: pci-roce
# kernels: 6.12
# programs: pin_memory rdmo_demo xio_echo_server xio_echo_client xio_kv
# timeout: 600

[ "$($ORDINARY_USER id -u)" = 1000 ] || fail "the user is not an ordinary one"
refuses $ORDINARY_USER pin_memory region 9000000
expect 'may lock 8388608 bytes' refusal.out

$ORDINARY_USER bareverbs bench -n 2 --warm-up 0 > tour.out
for test in rpc-lat rpc-bw rdmo-append rdmo-scatter peer-lat; do
    $ORDINARY_USER bareverbs bench $test -n 20 > $test.out
done

$ORDINARY_USER rdmo_demo > demo.out
expect 'scatter verified' demo.out

# serve PROGRAM ARGUMENT...: starts a server, and sets $server and $uri.
serve() {
    $ORDINARY_USER "$@" > server.out 2>&1 &
    server=$!
    wait_until eval "grep -q listening server.out || ! kill -0 $server"
    expect '^listening at' server.out
    uri=$(awk '{ print $3 }' server.out)
}

serve xio_echo_server "rdma://$ADDRESS:0"
[ "$(echo ping | $ORDINARY_USER xio_echo_client "$uri")" = ping ] || fail "no echo"
kill $server
wait $server || true

serve xio_kv serve "rdma://$ADDRESS:0"
head -c 1000000 /dev/urandom > value
$ORDINARY_USER xio_kv put "$uri" key < value
$ORDINARY_USER xio_kv get "$uri" key > copy
cmp value copy
kill $server
wait $server || true
