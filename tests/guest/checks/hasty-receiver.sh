# A queue pair that is dropped as soon as it has received still acknowledges the message.
# devices: rxe
# kernels: newest
# programs: hasty_receiver

# This is a race, which a reset before the destruction loses in about 1 round of 50.
hasty_receiver 120
