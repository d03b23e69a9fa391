"""What the halves of the comparison share. Each other module here is a half, with a `compare(options)`."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bareverbs-peers"


class Failure(Exception):
    """Ends the comparison with a message."""


def note(text):
    print(text, file=sys.stderr, flush=True)


def run(*command, env=None, timeout=None):
    """Runs a command in the repository's root, with `env` added, and returns its standard output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=ROOT, env=os.environ | (env or {}), timeout=timeout, capture_output=True, text=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"cannot run {words[0]}: {error}") from error
    if done.returncode != 0:
        raise Failure(f"`{' '.join(words)}` has failed with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def conda_forge(*packages):
    """The prefix of an environment that holds `packages`, such as "ucx=1.22"."""
    prefix = CACHE / "+".join(packages).replace("=", "-")
    if not (prefix / "complete").exists():
        if not shutil.which("micromamba"):
            raise Failure(f"micromamba is needed, to install {' and '.join(packages)} from conda-forge")
        note(f"installing {' '.join(packages)} from conda-forge")
        shutil.rmtree(prefix, ignore_errors=True)
        run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *packages)
        (prefix / "complete").touch()
    return prefix


def debian(suite, *packages):
    """The root of a tree that holds `packages` and all that they depend on. The host's own are left alone."""
    script = 'set -e; shopt -s inherit_errexit; . "$0"; cached debian-peers unpack_with_dependencies "$@"'
    return Path(run("bash", "-c", script, ROOT / "tests/guest/packages.sh", suite, *packages).strip()) / "tree"


def spread(values):
    """The median and the range, as text."""
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_table(title, header, rows):
    """Prints Markdown that also lines up in a terminal."""
    rows = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |", flush=True)
