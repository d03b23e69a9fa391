# Every conformance case passes, and the device skips exactly those that are listed for it.
# timeout: 1200
# expected-complaint: rxe0: qp#[0-9]+ .* non-flush error status

echo 2 > /proc/sys/vm/nr_hugepages
cat "/inside/skips/$DEVICE" > skips
[ ! -e "/inside/skips/$DEVICE-$KERNEL" ] || cat "/inside/skips/$DEVICE-$KERNEL" >> skips
# One guest also shows that the cases need no privilege, and fit into 8 MiB of locked memory.
user=
if [ "$DEVICE-$KERNEL" = pci-roce-6.12 ]; then
    user=$ORDINARY_USER
    chmod 755 .
    chmod 666 /dev/udmabuf
fi
$user bareverbs selftest --skips skips --timeout $((120 * PATIENCE))
