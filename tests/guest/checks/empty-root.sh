# The static command needs no library, and no softnic. In an otherwise empty root it finds and opens an mlx5 device,
# and names the driver of a device that it has no provider for.
# devices: pci-roce
# kernels: newest
# programs: bareverbs-static

mkdir -p root/dev
cp /programs/bareverbs-static root/bareverbs
cp -a /dev/infiniband root/dev/
unset BAREVERBS_DEVICE

chroot root /bareverbs devices > devices.out
expect '^mlx5_0: provider mlx5, firmware [0-9.]+.*\(default\)$' devices.out
expect 'port 1: active' devices.out

# Debian's kernels have no third driver that runs without hardware. So the other device is a made-up entry in
# sysfs, which the command reads once netlink is closed to it, as in a strict container.
mkdir -p root/sys/class/infiniband_verbs/uverbs7 root/sys/class/infiniband/rdmap0s6/device
echo rdmap0s6 > root/sys/class/infiniband_verbs/uverbs7/ibdev
ln -s ../../bus/pci/drivers/efa root/sys/class/infiniband/rdmap0s6/device/driver
strace -o /dev/null -e inject=socket:error=EPERM chroot root /bareverbs devices > devices.out
expect '^rdmap0s6: provider none' devices.out
expect 'its driver, efa, is unsupported' devices.out
