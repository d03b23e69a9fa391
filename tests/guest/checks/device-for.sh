# The adapter for an address of another host is found, even if that host answers only after several tries.
# devices: rxe
# kernels: newest
# programs: device_for

ip netns add beyond
ip link add near type veth peer name far netns beyond
trap 'rdma link delete rxe_near; ip link delete near; ip netns delete beyond' EXIT
ip address add 203.0.113.1/24 dev near
ip -netns beyond address add 203.0.113.2/24 dev far
ip -netns beyond link set far up
ip link set near up
rdma link add rxe_near type rxe netdev near

delay_packets near
device_for 203.0.113.2 > found
expect '^rxe_near$' found
