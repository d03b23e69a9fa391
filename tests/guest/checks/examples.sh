# Every example runs as two processes: over descriptor files, over rdma_cm, and over DC where the device has it.
# kernels: 6.12
# programs: send send_immediate write write_immediate read many_connections sync_event copy_file
# timeout: 900

# by_files EXAMPLE OPTION...: by its path, since `read` is also a word of the shell.
by_files() {
    local example=/programs/$1 responder
    shift
    "$example" responder "$@" > server.out 2>&1 &
    responder=$!
    "$example" requester "$@" > client.out 2>&1 && wait $responder || { cat server.out client.out; fail "$example $*"; }
    [ -z "$(find . -name '*.desc*')" ] || fail "$example has left its descriptors behind"
}

# by_address EXAMPLE OPTION...
by_address() {
    local example=/programs/$1
    shift
    pair "$example responder -c --listen-addr $ADDRESS $*" "$example requester -c -a $ADDRESS $*"
}

each_pair() {
    local way=$1 example
    shift
    for example in send send_immediate write write_immediate; do
        $way $example -s "text-of-$example" "$@"
        expect "received \"text-of-$example\"" server.out
    done
    $way read -s text-of-read "$@"
    expect 'received "text-of-read"' client.out
    $way sync_event "$@"
    expect 'answered 0xd0cb' client.out
    expect 'set 0xffffffffffffffff' server.out
}

many() {
    $1 many_connections -n 3
    [ "$(grep -c 'received "Hi' server.out)" = 3 ] || fail "not three messages: $(cat server.out)"
}

each_pair by_files
many by_files
[ "$DEVICE" = rxe ] || each_pair by_files -t dc

# On InfiniBand rdma_cm needs a subnet manager, and the guest has none.
if [ "$DEVICE" != pci-ib ]; then
    each_pair by_address
    many by_address
    head -c 2500000 /dev/urandom > original
    pair "copy_file serve original -a $ADDRESS:13579" "copy_file fetch copy -a $ADDRESS:13579"
    cmp original copy
fi
