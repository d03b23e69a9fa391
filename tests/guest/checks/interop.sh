# Our stack and stock rdma-core are each other's peers, in both roles, and check every byte.
# kernels: 6.12
# programs: rc_pingpong bareverbs_peer libibverbs_peer

for size in 1 4096 70000; do
    stock="ibv_rc_pingpong -g $GID_INDEX -e -c -s $size -n 20"
    pair "$stock" "rc_pingpong client $ADDRESS:18515 $size 20"
    expect "^20 rounds of $size bytes verified" client.out
    if grep 'invalid data' server.out; then fail "the stock server has received other bytes"; fi
    pair "rc_pingpong server $ADDRESS:18515 $size 20" "$stock $ADDRESS"
    expect "^20 rounds of $size bytes verified" server.out
done

# Writes, reads, atomics, and the byte order of immediates.
mkfifo lines
libibverbs_peer "$GID_INDEX" < lines 2> theirs.out | bareverbs_peer > lines 2> ours.out || cat theirs.out
expect '^(bare|libib)verbs_peer: verified$' ours.out theirs.out
