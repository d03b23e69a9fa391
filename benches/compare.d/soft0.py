"""`soft0` between two processes, against the shared-memory transports of UCX and libfabric.

A cache line's crossing is timed before and after every run. On a virtual machine it flips between a near and a far
value, which every figure follows, so runs are compared only within one of those, and a run across a flip is dropped.
"""

import json
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass

from lib import HERE, TARGET, conda_forge, debian, figure, note, print_table, run, spread

MIB = 1 << 20
# Crossings that differ by more than this factor are not alike.
ALIKE = 1.6


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    # The bound on our figure over the peer's: from above for a time, and else from below.
    target: float
    test: str
    size: int
    iterations: int
    # The tests of ucx_perftest, of which the best counts: UCT's are the bare transport, and UCP's the protocols on it.
    ucx_tests: tuple
    # How many of the peer's messages one of ours stands for.
    messages: int = 1

    @property
    def is_time(self):
        return self.unit == "ns"

    def from_rate(self, per_second):
        return per_second * self.size / 1e9 if self.unit == "GB/s" else per_second / 1e6


ROWS = [
    Row("8-byte send latency", "ns", 1.25, "send-lat", 8, 200_000, ("am_lat", "ucp_am_lat")),
    Row("8-byte write latency", "ns", 1.5, "write-lat", 8, 200_000, ("put_lat", "ucp_put_lat")),
    Row("8-byte send rate", "M/s", 1, "send-bw", 8, 2_000_000, ("am_bw", "ucp_am_bw")),
    Row("1 MiB send", "GB/s", 1.5, "send-bw", MIB, 1500, ("ucp_am_bw",)),
    Row("1 MiB write", "GB/s", 1.5, "write-bw", MIB, 1500, ("ucp_am_bw",)),
    Row("1 MiB read", "GB/s", 1.5, "read-bw", MIB, 1500, ("ucp_am_bw",)),
    Row("xio 8-byte round trip", "ns", 1.75, "rpc-lat", 8, 200_000, ("am_lat", "ucp_am_lat"), messages=2),
]


class Contenders:
    """Installs and builds everybody. Each measuring method returns one figure in its row's unit."""

    def __init__(self, cpus):
        self.cpus = cpus
        tree = debian("bookworm", "ucx-utils", "libfabric-bin")
        self.debian_programs = tree / "usr/bin"
        folders = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"]
        self.debian_env = {"PEER_LIBRARIES": ":".join(str(tree / folder) for folder in folders)}
        # The tree has its own C library, which works only under its own loader.
        self.debian_loader = tree / "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"
        # Only a package's installation would give this library the name by which libfabric asks for it.
        self.psm = next((tree / "usr/lib/libpsm1").glob("libpsm_infinipath.so.*"))
        self.ucx = {
            "1.13": ([self.debian_loader, self.debian_programs / "ucx_perftest"], self.debian_env),
            "1.22": ([conda_forge("ucx=1.22") / "bin/ucx_perftest"], {}),
        }
        if not os.environ.get("BAREVERBS_COMPARE_NO_BUILD"):
            note("building")
            run("cargo", "build", "--release")
            run("cargo", "build", "--release", "--package", "bareverbs-benches", "--bin", "line-probe")

    def crossing(self):
        return float(run(TARGET / "release/line-probe", *self.cpus, timeout=60))

    def of(self, row):
        """Who runs in `row`, by name."""
        found = {"soft0": lambda: self.bareverbs(row)}
        for version in self.ucx:
            for test in row.ucx_tests:
                found[f"UCX {version} {test}"] = lambda v=version, t=test: self.ucx_perftest(row, v, t)
        if row.test == "send-lat":
            found["libfabric 1.17 shm"] = lambda: self.fi_pingpong(row)
        return found

    def bareverbs(self, row):
        pins = ",".join(map(str, self.cpus))
        options = ["--device", "soft0", "--size", row.size, "--iters", row.iterations, "--pin", pins, "--json"]
        warm_up = ["--warm-up", row.iterations // 10]
        result = json.loads(run(TARGET / "release/bareverbs", "bench", row.test, *options, *warm_up, timeout=120))
        return result["p50_ns"] if row.is_time else row.from_rate(result["msgs_per_s"])

    def pair(self, command, env):
        return run(HERE / "pair", *reversed(self.cpus), *command, env=env, timeout=130).splitlines()[-1]

    def ucx_perftest(self, row, version, test):
        program, env = self.ucx[version]
        transport = [] if test.startswith("ucp") else ["-x", "posix", "-d", "memory"]
        options = ["-t", test, "-s", row.size, "-n", row.iterations, "-w", row.iterations // 10, "-f", "-v"]
        fields = self.pair([*program, *options, *transport], env | {"UCX_TLS": "sm,self"}).split(",")
        median_us, per_second = float(fields[1]), float(fields[-1])
        return median_us * 1000 * row.messages if row.is_time else row.from_rate(per_second)

    def fi_pingpong(self, row):
        """It reports only a mean."""
        options = ["-p", "shm", "-e", "rdm", "-S", row.size, "-I", row.iterations]
        command = [self.debian_loader, "--preload", self.psm, self.debian_programs / "fi_pingpong", *options]
        return float(self.pair(command, self.debian_env).split()[-2]) * 1000


def measure(row, contenders, rounds):
    """Every run that no flip has disturbed, as (crossing, contender, figure)."""
    runs, after = [], contenders.crossing()
    for number in range(rounds):
        note(f"{row.name}: round {number + 1} of {rounds}")
        for name, measure_once in contenders.of(row).items():
            before, value, after = after, measure_once(), contenders.crossing()
            if max(before, after) <= ALIKE * min(before, after):
                runs.append(((before + after) / 2, name, value))
    return runs


def alike_groups(runs):
    groups = []
    for each in sorted(runs):
        if not groups or each[0] > ALIKE * groups[-1][0][0]:
            groups.append([])
        groups[-1].append(each)
    return groups


def summarise(row, runs):
    """The line of the table of ratios, if both we and UCX have run, and one line for each contender."""
    crossing = figure(statistics.median(crossing for crossing, _, _ in runs))
    figures = defaultdict(list)
    for _, name, value in runs:
        figures[name].append(value)
    details = [
        [row.name, crossing, name, f"{spread(values)} {row.unit}", len(values)]
        for name, values in sorted(figures.items())
    ]
    medians = {name: statistics.median(values) for name, values in figures.items()}
    rivals = [name for name in figures if name.startswith("UCX")]
    if "soft0" not in figures or not rivals:
        return [], details
    best = (min if row.is_time else max)(rivals, key=medians.get)
    ratios = [ours / theirs for ours in figures["soft0"] for theirs in figures[best]]
    ratio = statistics.median(ratios)
    is_met = ratio <= row.target if row.is_time else ratio >= row.target
    verdict = f"{'at most' if row.is_time else 'at least'} {row.target}: {'met' if is_met else 'missed'}"
    ours, theirs = (f"{figure(medians[name])} {row.unit}" for name in ("soft0", best))
    return [[row.name, crossing, ours, theirs, best, spread(ratios), verdict]], details


def compare(options):
    contenders = Contenders(options.cpus)
    rows = [row for row in ROWS if options.rows in row.name]
    if options.prepare or not rows:
        return
    ratios, details = [], []
    for row in rows:
        for group in alike_groups(measure(row, contenders, options.rounds)):
            ratio, each = summarise(row, group)
            ratios += ratio
            details += each
    print_table("Every contender: median (range)", ["", "Line, ns", "Who", "Figure", "Runs"], details)
    header = ["", "Line, ns", "soft0", "UCX", "Best UCX", "Ratio", "Target"]
    print_table("soft0 over the best UCX: median (range) of all pairs of runs", header, ratios)
