# A thread's plain stores ring the doorbell that the real mlx5_ib has mapped, and another process echoes the bytes.
# devices: pci-roce
# kernels: 6.12

for doorbell in blueflame plain; do
    bareverbs bench peer-lat --verify -n 40 -s 8,5000 --doorbell $doorbell --timeout $((60 * PATIENCE)) --json > out 2> progress.out ||
        fail "$(cat progress.out)"
    [ "$(grep -c '"iterations":40,"verified":true' out)" = 2 ] || { cat out; fail "a size is missing"; }
    expect '"baseline"' out
done

refuses bareverbs bench peer-lat --cuda
expect 'cannot load the CUDA driver' refusal.out
