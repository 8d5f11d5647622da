"""Time arrkernel beside its peers, and check every result: python -m benchmarks.compare

Each contender has a process of its own, with empty caches and with its inputs already where it
computes. A time is the median wall time of a finished call, allocation of the results included.
"of copy" is the least traffic that a workload needs, over arrkernel's time, as a percentage of the
bandwidth that a plain copy reaches on the same machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import as_tuple, is_right, least_traffic, load
from benchmarks.contenders import CONTENDERS

PEERS = {
    "cpu": ["numpy", "numba", "jax", "torch", "torch.compile"],
    "gpu": ["cupy", "jax", "torch.compile"],
}
CACHES = ("ARRKERNEL_CACHE", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
KEEP_PAGES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
CHECKED_SIZE = 2**24  # NumPy in float64 would take minutes at the sizes that fill a GPU.


def timings(call, budget=0.5):
    """The time of the first call, and the median of those that follow."""
    times = []
    while len(times) < 4 or (sum(times[1:]) < budget and len(times) < 2000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def copy_bandwidth(gpu, n):
    """Bytes read and written each second by a copy of a few times the workloads' size."""
    source = np.ones(4 * n, np.float32)
    if gpu:
        import pycuda.driver

        import arrkernel as ark

        there, back = ark.to_device(source, "cuda"), ark.to_device(source, "cuda")

        def copy():
            with there.device:
                pycuda.driver.memcpy_dtod(back.address, there.address, source.nbytes)
            ark.synchronize()

        return 2 * source.nbytes / timings(copy)[1]
    threads = int(os.environ.get("ARRKERNEL_THREADS") or os.cpu_count())
    parts = np.array_split(source.copy(), threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        return 2 * source.nbytes / timings(lambda: list(pool.map(np.copyto, *parts)))[1]


def measure(contender, function, suite, name, n):
    def arguments(seed, size):
        return suite.INPUTS[name](np.random.default_rng(seed), size)

    def placed(inputs):
        return [contender.place(x) if isinstance(x, np.ndarray) else x for x in inputs]

    inputs = arguments(0, n)
    there = placed(inputs)
    first, median = timings(lambda: contender.wait(function(*there)))
    results = [contender.fetch(result) for result in as_tuple(function(*there))]
    row = {"first": first, "seconds": median, "bytes": least_traffic(suite, name, inputs, results)}
    size = min(n, CHECKED_SIZE)
    results = [contender.fetch(each) for each in as_tuple(function(*placed(arguments(1, size))))]
    is_checked = is_right(results, getattr(suite, name), arguments(1, size))
    return row if is_checked else {"error": "wrong"}


def work(options, names):
    """Write the rows as they come, so that a crash loses only the rest."""
    warnings.simplefilter("ignore")
    contender = CONTENDERS[options.worker](options.suite, options.gpu)
    rows = {}
    for name in names:
        try:
            if function := contender.find(name):
                rows[name] = measure(contender, function, load(options.suite), name, options.n)
        except Exception as error:
            rows[name] = {"error": type(error).__name__}
            print(f"{options.worker}, {name}: {error!r}"[:200], file=sys.stderr)
        options.json.write_text(json.dumps(rows))


def run_worker(who, options):
    python = sys.executable if who == "arrkernel" else options.peer_python
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.json"
        command = [python, "-m", __spec__.name, *sys.argv[1:], "--worker", who, "--json", rows]
        environment = os.environ | dict.fromkeys(CACHES, folder)
        environment |= KEEP_PAGES if options.keep_pages else {}
        done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
        complaints = done.stderr.strip().splitlines()
        if done.returncode:
            print(f"{who} stopped: {''.join(complaints[-1:])}")
        else:
            print(*(line + "\n" for line in complaints if line.startswith(who)), sep="", end="")
        return json.loads(rows.read_text()) if rows.exists() else {}


def report(options, names):
    peers = options.peers or PEERS["gpu" if options.gpu else "cpu"]
    table = {who: run_worker(who, options) for who in ["arrkernel", *peers]}
    bandwidth = copy_bandwidth(options.gpu, options.n)
    if options.json:
        options.json.write_text(json.dumps({"copy_bandwidth": bandwidth, **table}, indent=1))
    key = "first" if options.first_call else "seconds"
    print(f"{'ms':20}", *(f"{title:>13}" for title in [*table, "peer / ours", "of copy"]))
    ratios, finished = [], 0
    for name in names:
        ours, *others = rows = [table[who].get(name, {"error": "-"}) for who in table]
        cells = [f"{row[key] * 1e3:.3f}" if key in row else row["error"][:13] for row in rows]
        rivals = [row[key] for row in others if key in row]
        if key in ours:
            finished += 1
            ratios += [min(rivals) / ours[key]] if rivals else []
            cells.append(f"{ratios[-1]:.2f}" if rivals else "-")
            cells.append(f"{ours['bytes'] / ours[key] / bandwidth:.0%}" if ours["bytes"] else "-")
        print(f"{name:20}", *(f"{cell:>13}" for cell in cells))
    print(f"A copy moves {bandwidth / 1e9:.1f} GB/s.")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Best peer over arrkernel: {mean:.2f}x geometric mean, {min(ratios):.2f}x at worst.")
    return finished == len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="arrays")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--n", type=int, default=2**24, help="about how many elements")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers")
    parser.add_argument("--first-call", action="store_true", help="compare compile times")
    parser.add_argument("--keep-pages", action="store_true", help="spare all malloc's page faults")
    parser.add_argument("--json", type=Path, help="write all figures here")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (suite := load(options.suite)) is None:
        parser.error(f"there is no suite {options.suite!r}")
    if unknown := set(options.only or ()) - set(suite.INPUTS):
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(suite.INPUTS)}")
    names = options.only or list(suite.INPUTS)
    if options.worker:
        work(options, names)
    elif not report(options, names):
        sys.exit(1)


if __name__ == "__main__":
    main()
