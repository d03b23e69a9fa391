# Our benchmarks move verified data through the real kernel.
# devices: pci-roce pci-ib rxe
# kernels: 6.12

bareverbs bench --verify -n 10 --json > tour.out 2> progress.out
for test in write send read atomic; do
    expect "\"test\":\"$test-lat\".*\"verified\":true" tour.out
    expect "\"test\":\"$test-bw\".*\"verified\":true" tour.out
done
bareverbs bench send-lat --verify -n 20 -s 3000 -e
bareverbs bench write-bw --verify -n 20 -s 1000 -b -q 2 -t 8
pair "bareverbs bench --listen=$ADDRESS" "bareverbs bench read-bw $ADDRESS --verify -n 20 -s 5000 -m 512 -o 1"
expect 'mtu 512 B.*read depth 1,' server.out client.out
[ "$DEVICE" = pci-ib ] ||
    pair "bareverbs bench --listen=$ADDRESS" "bareverbs bench send-bw $ADDRESS --verify -n 20 -R -T 32"

bareverbs doctor > doctor.out
expect "^ok +port +$BAREVERBS_DEVICE port 1 is active" doctor.out

# Soft-RoCE counts its packets, and each of these writes is one.
if [ "$DEVICE" = rxe ]; then
    bareverbs bench write-bw -n 100 -s 8 --warm-up 0 -W hw_counters/sent_pkts > counters.out
    expect 'hw_counters/sent_pkts \+[1-9][0-9]{2}$' counters.out
fi
