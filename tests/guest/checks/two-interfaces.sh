# Two Soft-RoCE devices at the ends of one link: packet loss, IPv6, and each way in which a connection can fail.
# devices: rxe
# kernels: newest
# programs: copy_file send

ip link add left type veth peer name right
trap 'rdma link delete rxe_left; rdma link delete rxe_right; ip link delete left' EXIT
attach() {
    # Both ends are in one namespace, so each must take packets from an address of its own host.
    echo 1 > "/proc/sys/net/ipv4/conf/$1/accept_local"
    echo 0 > "/proc/sys/net/ipv6/conf/$1/accept_dad"
    ip address add "198.51.100.$2/24" dev "$1"
    ip link set "$1" up
    rdma link add "rxe_$1" type rxe netdev "$1"
}
attach left 1
attach right 2

counter() { cat /sys/class/infiniband/rxe_left/ports/1/hw_counters/"$1" /sys/class/infiniband/rxe_right/ports/1/hw_counters/"$1" | awk '{ sum += $1 } END { print sum }'; }
copy() {
    rm -f copy
    pair "copy_file serve original -d rxe_left -a $1" "copy_file fetch copy -d $2 -a $1"
    cmp original copy
}

# The first connection must find its neighbour. Over this link the answer comes so soon that the kernel misses it.
pair "send responder -c -d rxe_left --listen-addr 198.51.100.1" \
    "send requester -c -d rxe_right --timeout $((10 * PATIENCE)) -a 198.51.100.1"

head -c 300000 /dev/urandom > original
before=$(counter completer_retry_err)
# Only the server's packets are lost, since nothing repeats a leaving client's last acknowledgement and farewell.
tc qdisc add dev left root netem loss 3% seed 1
copy 198.51.100.1:13579 rxe_right
dropped=$(tc -s qdisc show dev left | sed -n 's/.*dropped \([0-9]*\).*/\1/p')
retries=$(($(counter completer_retry_err) - before))
echo "$dropped packets of data dropped, $retries retransmissions, $(counter duplicate_request) duplicate requests"
[ "$dropped" -gt 0 ] && [ "$retries" -gt 0 ] || fail "the link has lost nothing, or nothing was sent again"
pass_packets left

ip address add 2001:db8::1/64 dev left
wait_until grep -qs '^2001:0db8' /sys/class/infiniband/rxe_left/ports/1/gids/2
copy '[2001:db8::1]:13579' rxe_left

# Only silence has to be waited out, so the other failures get all the time that a slow host needs.
# The kernel asks for an absent neighbour until the time is up, so that is silence too.
impatient="send requester -c -d rxe_right --timeout $((5 * PATIENCE)) -a"
client="send requester -c -d rxe_right --timeout $((60 * PATIENCE)) -a"
# A neighbour that answers only after several tries is still reached, so this is a refusal.
ip neighbour flush dev right
delay_packets right
refuses $client 198.51.100.1
expect '\[Refused\]' refusal.out
pass_packets right
refuses $impatient 198.51.100.9
expect '\[Unreachable\]' refusal.out

# To the kernel a loopback listener is a wildcard. Ours turns the other end of the link away.
send responder -c -d rxe_left --timeout $((120 * PATIENCE)) > server.out 2>&1 &
server=$!
wait_until is_listening
refuses $client 198.51.100.1
expect '\[Rejected\]' refusal.out
drop_packets left
refuses $impatient 198.51.100.1
expect '\[TimedOut\]' refusal.out
pass_packets left
send requester -c -d rxe_left -a 127.0.0.1
wait $server

# The kernel removes a device only once its users have closed it, so this ends only if the server is told.
send responder -c -d rxe_left --listen-addr 198.51.100.1 > server.out 2>&1 &
server=$!
wait_until is_listening
rdma link delete rxe_left
if wait $server; then fail "the server has not noticed"; fi
expect '\[DeviceRemoved\]' server.out
rdma link add rxe_left type rxe netdev left
