"""The provider's CPU cost beside libmlx5's, each on a device that does nothing."""

import statistics

from lib import HERE, ROOT, TARGET, conda_forge, figure, note, print_table, run, spread

# Each of our cases, and libmlx5's nearest.
ROWS = {
    "cycle, safe": "cycle",
    "cycle, raw": "cycle",
    "post an inline write": "write_inline",
    "post an inline write of run-time length": "write_inline",
    "post a send": "send",
    "post 32 writes": "write_32",
    "post a receive": "receive",
    "poll 16 completions": "poll_16",
    "poll 16 completions with buffers": "poll_16",
    "poll 16 completions of 1,000 queue pairs": "poll_16",
    "poll an empty queue": "poll_empty",
}
INSTRUCTIONS = "cargo run --quiet --release --package bareverbs-benches --bin instructions".split()


def ours(output):
    rows = (line.rsplit(maxsplit=1) for line in output.splitlines())
    return {name: float(value) for name, value in rows if name in ROWS}


def theirs(output):
    """The better of libmlx5's two APIs, for each case."""
    best = {}
    for name, _api, value in map(str.split, output.splitlines()):
        best[name] = min(float(value), best.get(name, float("inf")))
    return best


def compare(options):
    prefix, program = conda_forge("rdma-core=65"), TARGET / "libmlx5-costs"
    note("building")
    run(*"cargo build --quiet --release --package bareverbs-benches --bins".split())
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-libverbs", "-lmlx5"]
    run("gcc", "-O2", "-Wall", "-isystem", prefix / "include", "-o", program, HERE / "libmlx5.c", *libraries)
    if options.prepare:
        return

    pinned = ["taskset", "--cpu-list", options.cpus[0]]
    libmlx5 = [*pinned, ROOT / "tests/libmlx5/pretend", program]
    rounds = []
    for index in range(options.rounds):
        note(f"provider: round {index + 1} of {options.rounds}")
        rounds.append((ours(run(*pinned, TARGET / "release/best-times")), theirs(run(*libmlx5, "time"))))
    our_counts, their_counts = ours(run(*INSTRUCTIONS)), theirs(run(*libmlx5, "step"))

    def row(case, peer):
        counts = our_counts[case], their_counts[peer]
        times = [(mine[case], other[peer]) for mine, other in rounds]
        medians = [figure(statistics.median(column)) for column in zip(*times)]
        ratios = [mine / other for mine, other in times]
        return [case, *(f"{count:.0f}" for count in counts), figure(counts[0] / counts[1]), *medians, spread(ratios)]

    print_table(
        "CPU cost per call, caller included, beside libmlx5 of rdma-core 65 at its best",
        ["Case", "Instructions", "libmlx5", "Ratio", "ns", "libmlx5", "Ratio (range)"],
        [row(case, peer) for case, peer in ROWS.items() if options.rows in case],
    )
