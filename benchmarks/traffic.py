"""Count each workload's launches and memory traffic in the simulator: python -m benchmarks.traffic

"asked" is the bytes that threads read and write in global memory, and "touched" is the 32-byte
sectors that their warps touch, both over the least traffic that the workload needs. "conflicts" is
shared-memory bank conflicts over shared accesses, and "spills" is bytes, on sm_75 and sm_90.
"""

import argparse
import sys
from dataclasses import dataclass

import numpy as np

import arrkernel as ark
from arrkernel.cuda import nvrtc
from benchmarks import arrays, arrays_arrkernel, as_tuple, is_right, least_traffic

MOST_ASKED, MOST_TOUCHED = 1.15, 1.35


@dataclass
class Traffic:
    is_right: bool
    launches: int
    asked: float | None
    touched: float | None
    conflicts: float
    spills: int

    def shortcomings(self, name):
        faults = {
            "wrong result": not self.is_right,
            "launches": not 0 < self.launches <= arrays.LAUNCHES[name],
            "bytes": (self.asked or 0) > MOST_ASKED,
            "sectors": (self.touched or 0) > MOST_TOUCHED,
            "spills": self.spills > 0,
        }
        return [fault for fault, is_found in faults.items() if is_found]


def measure(name, n):
    reference = getattr(arrays, name)
    inputs = arrays.INPUTS[name](np.random.default_rng(2), n)
    compiled = ark.jit(getattr(arrays_arrkernel, name, reference), target="sim", strict=True)
    results = [np.asarray(result) for result in as_tuple(compiled(*inputs))]
    launches = ark.last_run().launches

    def counted(*counters):
        return sum(getattr(each.counters, counter) for each in launches for counter in counters)

    floor = least_traffic(arrays, name, inputs, results)
    reports = [
        report
        for source in {launch.source for launch in launches}
        for architecture in (75, 90)
        for report in nvrtc.resources(source, architecture).values()
    ]
    return Traffic(
        is_right=is_right(results, reference, inputs),
        launches=len(launches),
        asked=floor and counted("bytes_read", "bytes_written") / floor,
        touched=floor and 32 * counted("sectors") / floor,
        conflicts=counted("bank_conflicts") / max(counted("shared_accesses"), 1),
        spills=sum(report.spill_stores for report in reports),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2**22, help="about how many elements")
    parser.add_argument("--only", nargs="+", choices=arrays.INPUTS, metavar="WORKLOAD")
    options = parser.parse_args()
    titles = ("launches", "asked", "touched", "conflicts", "spills")
    print(" " * 20, *(f"{title:>9}" for title in titles))
    short = []
    for name in options.only or arrays.INPUTS:
        traffic = measure(name, options.n)
        ratios = [f"{ratio:.2f}" if ratio else "-" for ratio in (traffic.asked, traffic.touched)]
        cells = [traffic.launches, *ratios, f"{traffic.conflicts:.1%}", traffic.spills]
        faults = traffic.shortcomings(name)
        print(f"{name:20}", *(f"{cell:>9}" for cell in cells), *faults, flush=True)
        short += faults
    sys.exit(bool(short))


if __name__ == "__main__":
    main()
