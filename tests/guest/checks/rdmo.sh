# RDMO between processes: DOCA's demo, both benchmarks with verification, and the worker's command.
# devices: pci-roce rxe
# kernels: 6.12
# programs: rdmo_demo

rdmo_demo > demo.out
expect 'append verified' demo.out
expect 'scatter verified' demo.out

for test in rdmo-append rdmo-scatter; do
    pair "bareverbs bench --listen=$ADDRESS" "bareverbs bench $test $ADDRESS --verify -n 300 -s 64,5000 --json"
    expect '"size_bytes":5000,"iterations":300,"verified":true' client.out
done

bareverbs rdmo-worker --listen "$ADDRESS" --json > worker.out &
worker=$!
wait_until grep -q listening worker.out
refuses bareverbs rdmo-worker --listen "$ADDRESS"
kill -TERM $worker
wait $worker
expect '"event":"stopped"' worker.out
