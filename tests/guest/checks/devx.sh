# Firmware commands from user space, through the real kernel.
# devices: pci-roce pci-ib
# kernels: 6.12
# programs: devx

devx "$BAREVERBS_DEVICE" > example.out
expect 'arrived: written by a queue pair' example.out

bareverbs devices --caps > capabilities.out
expect 'general.log_max_uctx  *15' capabilities.out
