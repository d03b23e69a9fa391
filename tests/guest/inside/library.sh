# What every check can call. Checks run in busybox's sh under `set -e`, in an empty folder, as root, with:
#
#   DEVICE            pci-roce, pci-ib or rxe
#   KERNEL            6.1, 6.12 or newest
#   BAREVERBS_DEVICE  mlx5_0 or rxe0
#   ADDRESS           the device's IP address; loopback on InfiniBand
#   INTERFACE         its network interface; empty on InfiniBand
#   GID_INDEX         the GID for stock tools
#   /logs/model.log   what the PCI model has logged so far

fail() {
    echo "failed: $*"
    exit 1
}

# Loads modules from the list in packages.sh, and what they depend on.
load_module() {
    local module
    for module; do
        [ -e "/modules/$module.ko" ] && [ ! -e "/sys/module/$module/initstate" ] || continue
        load_module $(cat "/modules/$module.needs")
        insmod "/modules/$module.ko"
    done
}

# wait_until COMMAND...: repeats the command until it succeeds, for a minute at least.
wait_until() {
    local tries=$((600 * PATIENCE))
    until "$@"; do
        tries=$((tries - 1))
        [ $tries -gt 0 ] || fail "timed out waiting for: $*"
        sleep 0.1
    done
}

# Whether any server listens, on TCP or through rdma_cm.
is_listening() {
    grep -qE '^ *[0-9]+: [^ ]+ [^ ]+ 0A ' /proc/net/tcp /proc/net/tcp6 ||
        rdma resource show cm_id | grep -q LISTEN
}

# pair SERVER CLIENT: runs two command lines, the second once the first listens. Both must succeed.
# Their output is left in server.out and client.out.
pair() {
    local server limit=$((120 * PATIENCE)) server_status=0 client_status=0
    timeout $limit sh -c "exec $1" > server.out 2>&1 &
    server=$!
    wait_until eval "is_listening || ! kill -0 $server 2> /dev/null"
    timeout $limit sh -c "exec $2" > client.out 2>&1 || client_status=$?
    [ $client_status = 0 ] || kill $server 2> /dev/null || true
    wait $server || server_status=$?
    if [ $server_status != 0 ] || [ $client_status != 0 ]; then
        tail -n 20 server.out client.out
        fail "status $server_status from '$1', $client_status from '$2'"
    fi
    echo "ok: $1 | $2"
}

# expect PATTERN FILE...: each file must hold a line that matches the extended regular expression.
expect() {
    local pattern=$1 file
    shift
    for file; do
        grep -qE -- "$pattern" "$file" || { cat "$file"; fail "$file lacks '$pattern'"; }
    done
}

# refuses COMMAND...: the command must exit with status 1. Its output is left in refusal.out.
refuses() {
    local status=0
    "$@" > refusal.out 2>&1 || status=$?
    [ $status = 1 ] || { cat refusal.out; fail "status $status, not 1, from: $*"; }
}

# Each takes an interface, and acts on what it sends: drops it, holds it for half a second, or undoes either.
drop_packets() { tc qdisc add dev "$1" root netem loss 100%; }
delay_packets() { tc qdisc add dev "$1" root netem delay 500ms; }
pass_packets() { tc qdisc del dev "$1" root; }

# What stands before a command to run it as an ordinary user, with the common limit of 8 MiB on locked memory.
# Each step replaces the process, so `$!` is the command's.
ORDINARY_USER=/inside/ordinary-user
