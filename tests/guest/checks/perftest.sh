# `bench --perftest` is either end of each of stock perftest's six RC programs.
# devices: rxe pci-ib
# kernels: 6.12

# On InfiniBand, perftest exchanges no GID unless it is given an index.
gid=
[ "$DEVICE" = pci-ib ] || gid="-x $GID_INDEX"

# both_roles TEST OPTIONS: every side that prints a result must name the size, 96 bytes.
both_roles() {
    local ours="bareverbs bench $1 --perftest $2 $gid" stock="ib_$(echo "$1" | tr - _) -F $2 $gid"
    pair "$stock" "$ours $ADDRESS"
    expect '^ +96 B ' client.out
    [ "$1" = read-lat ] || expect '^ 96 ' server.out
    pair "$ours --listen=$ADDRESS" "$stock $ADDRESS"
    expect '^ 96 ' client.out
    [ "$1" = read-lat ] || expect '^ +96 B ' server.out
}

for verb in write send read; do
    both_roles $verb-lat "-s 96 -n 20"
    both_roles $verb-bw "-s 96 -n 200 -q 2"
done
