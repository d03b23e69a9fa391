# xio between processes: both benchmarks with verification, and the examples.
# devices: pci-roce rxe
# kernels: 6.12
# programs: xio_echo_server xio_echo_client xio_kv

for test in rpc-lat rpc-bw; do
    pair "bareverbs bench --listen=$ADDRESS" "bareverbs bench $test $ADDRESS --verify -n 30 -s 8,20000 --json"
    expect '"size_bytes":8,"iterations":30,"verified":true' client.out
    expect '"size_bytes":20000,"iterations":30,"verified":true.*"rendezvous":true' client.out
done

# serve PROGRAM ARGUMENT...: starts a server, and sets $server and $uri.
serve() {
    "$@" > server.out 2>&1 &
    server=$!
    wait_until eval "grep -q listening server.out || ! kill -0 $server"
    expect "^listening at .* on $BAREVERBS_DEVICE" server.out
    uri=$(awk '{ print $3 }' server.out)
}

serve xio_echo_server "rdma://$ADDRESS:0"
printf 'one\ntwo\n' > lines
xio_echo_client "$uri" < lines > echoes
cmp lines echoes
kill $server
wait $server || true

serve xio_kv serve "rdma://$ADDRESS:0" 2
head -c 1500000 /dev/urandom > large
for key in lines large; do xio_kv put "$uri" $key < $key; done
for key in large lines; do
    xio_kv get "$uri" $key > copy
    cmp $key copy
done
refuses xio_kv get "$uri" absent
expect 'no such key' refusal.out
kill $server
wait $server || true
