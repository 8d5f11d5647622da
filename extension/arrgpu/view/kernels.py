"""The Kernels tab: a kernel's code in each language, and what it asks of the device."""

import math
import re

from arrgpu.view.code import Row, lines_of, listing
from arrgpu.view.markup import Html, count, figures, join, meter, note, plural, size, tag, warning
from arrgpu.view.model import CellRun, Kernel, optimised
from arrkernel.cuda.device import Counters, Limits
from arrkernel.lower.executable import Launch

WARP = 32
_REGISTER_UNIT = 256  # A warp's registers come in multiples of this.
_SCHEDULERS = 4  # Each has a quarter of a multiprocessor's registers.
_SHARED_UNIT = 128
_DIRECTIVE = re.compile(r"\s+\.|\.?[Ll]CPI")  # In assembly: data, and its labels.
_LOCATION = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")


def cuda_rows(run: CellRun, kernel: Kernel) -> list[Row]:
    launch = kernel.event
    return [
        Row(text, number, _links(run, kernel, number))
        for number, text in enumerate(lines_of(launch.source), 1)
    ]


def _links(run: CellRun, kernel: Kernel, line: int) -> tuple[int, ...]:
    if run.is_handwritten:
        return (line,)
    return run.links(kernel.event.source_spans.get(line))


def header_length(source: str) -> int:
    """How many lines of a generated kernel come before it: the primitives that kernels share."""
    lines = enumerate(lines_of(source))
    return next((n for n, line in lines if line.startswith('extern "C"')), 0)


def hidden_lines(kernel: Kernel) -> int:
    return header_length(kernel.event.source) if kernel.region else 0


def cuda_listing(run: CellRun, kernel: Kernel, most: int = 3000, header: bool = False) -> Html:
    rows = cuda_rows(run, kernel)
    start = hidden_lines(kernel)
    body = listing(rows[start:], "cuda", f"CUDA of {kernel.event.name}", most)
    if not (header and start):
        return body
    title = tag("summary", f"Lines 1–{start}: the warp and block primitives that it calls")
    return join(body, tag("details.fold", title, listing(rows[:start], "cuda", "Primitives")))


def located_at_calls(ptx: str, header: int) -> str:
    """PTX in which inlined code belongs to the kernel's own line that calls it.

    Where the compiler has lost the caller of an included file or of the first `header` lines,
    the latest one stands in.
    """
    outermost: dict[str, str] = {}
    latest = ""

    def relocate(location: re.Match[str]) -> str:
        nonlocal latest
        here, caller = location.groups()
        outermost[here] = found = outermost.get(caller, caller) if caller else here
        file, line, _ = found.split()
        if file == "1" and not 0 < int(line) <= header:
            latest = found
        return f".loc {latest or found}"

    return _LOCATION.sub(relocate, ptx)


def ptx_listing(run: CellRun, kernel: Kernel) -> Html:
    """Beside each run of instructions is the CUDA line that it came from."""
    from arrkernel.cuda import nvrtc

    ptx = nvrtc.compile_ptx(kernel.event.source, _limits(kernel).architecture)
    rows, line, numbered = [], 0, 0
    for text in lines_of(located_at_calls(ptx, hidden_lines(kernel)).partition("\t.section")[0]):
        if location := _LOCATION.search(text):
            line = int(location[1].split()[1])
        elif text.strip() and not text.lstrip().startswith(("//", ".file")):
            line *= text != "}"
            number = line if line not in (0, numbered) else ""
            links = _links(run, kernel, line) if line else ()
            rows.append(Row(re.sub(r"(?<=\S)\s+", " ", text), number, links))
            numbered = line
    return listing(rows, "ptx", f"PTX of {kernel.event.name}")


def cpu_listing(run: CellRun, kernel: Kernel, as_assembly: bool) -> Html:
    """The CPU's code for the whole of the kernel's region."""
    from arrkernel.cpu import engine
    from arrkernel.cpu.executable import Source
    from arrkernel.cpu.tuning import Tuning
    from arrkernel.runtime.variants import compiling

    assert kernel.region is not None
    with compiling:
        source = Source(optimised(kernel.region, "cpu", run.report.fused).program, Tuning())
        text = source.text
        if as_assembly:
            linked = engine.join(text, *(each.text for each in source.support()))
            text = engine.assembly(linked, source.effort)
    lines = [line for line in lines_of(text) if line and not _DIRECTIVE.match(line)]
    rows = [Row(line, number) for number, line in enumerate(lines, 1)]
    plan = "; ".join(dict.fromkeys(source.module.notes)) or "scalar code on one thread"
    return join(
        note(tag("b", "On the CPU"), " the whole region is one function: ", plan, "."),
        listing(rows, "assembly" if as_assembly else "llvm", "The CPU's code"),
    )


def dimensions(sizes: tuple[int, ...] | None) -> str:
    shown = list(sizes or ())
    while len(shown) > 1 and shown[-1] == 1:
        shown.pop()
    return " × ".join(f"{n:,}" for n in shown)


def description(kernel: Kernel) -> Html:
    """Its name, and why this version was chosen."""
    launch = kernel.event
    name, colon, why = launch.version.partition(": ") if kernel.is_cuda else ("", "", "")
    version = join(tag("b", name.capitalize()), ": ", why) if colon else launch.version
    remark = kernel.letter and "what a GPU would run; the CPU did the work"
    if kernel.region is None:
        remark, version = version, ""
    title = [kernel.badge, " ", tag("code", launch.name), remark and tag("i", " · ", remark)]
    return join(tag("div.title", title), version and note(version))


def geometry(launch: Launch) -> list[tuple[str, str] | None]:
    if launch.grid is None or launch.block is None:
        return []
    return [
        ("Grid, in blocks", dimensions(launch.grid)),
        ("Block, in threads", dimensions(launch.block)),
    ]


def resources(kernel: Kernel) -> Html:
    """What ptxas gives the kernel, and how many of its blocks then fit on a multiprocessor."""
    from arrkernel.cuda import nvrtc, signatures

    launch, limits = kernel.event, _limits(kernel)
    source, symbol = launch.source, launch.name
    if kernel.region is None:
        signature = signatures.signature(source, symbol)
        source, symbol = signature.source, signature.symbol
    used = nvrtc.resources(source, limits.architecture)[symbol]
    shared = used.shared + launch.shared
    tiles = [
        *geometry(launch),
        ("Registers a thread", used.registers),
        ("Shared memory", size(shared)),
    ]
    device = "this GPU" if launch.target == "cuda" and kernel.count else "an H100"
    remark = f"Registers are for sm_{limits.architecture}. Launch the kernel to see its occupancy."
    if launch.block and launch.grid:
        threads, blocks = math.prod(launch.block), math.prod(launch.grid)
        resident, limit = resident_blocks(limits, threads, used.registers, shared)
        share = resident * _rounded(threads, WARP) / limits.threads_per_multiprocessor
        tiles.append(("Occupancy", join(f"{share:.0%} ", meter(share))))
        remark = (
            f"On {device}, a multiprocessor holds {plural(resident, 'block')}, limited by {limit}."
        )
        if blocks < limits.multiprocessors:
            remark += f" This grid gives work to only {blocks} of its {limits.multiprocessors}."
    spills = used.spill_stores + used.spill_loads
    return join(
        figures(*tiles),
        note(remark),
        spills > 0 and warning(f"Registers spill: {size(spills)} of loads and stores a thread."),
    )


def resident_blocks(limits: Limits, threads: int, registers: int, shared: int) -> tuple[int, str]:
    """How many blocks a multiprocessor holds at once, and what it runs out of."""
    warps = _rounded(threads, WARP) // WARP
    per_warp = _rounded(max(registers, 1) * WARP, _REGISTER_UNIT)
    warps_by_registers = (
        limits.registers_per_multiprocessor // _SCHEDULERS // per_warp * _SCHEDULERS
    )
    reserved = limits.shared_per_multiprocessor - limits.shared_per_block
    per_block = _rounded(max(shared + reserved, 1), _SHARED_UNIT)
    bounds = {
        "its number of threads": limits.threads_per_multiprocessor // (warps * WARP),
        "its number of block slots": limits.blocks_per_multiprocessor,
        "its registers": warps_by_registers // warps,
        "its shared memory": limits.shared_per_multiprocessor // per_block,
    }
    tightest = min(bounds, key=bounds.__getitem__)
    return bounds[tightest], tightest


def counted(counters: Counters) -> Html:
    """The simulator's totals for a launch."""
    moved = counters.bytes_read + counters.bytes_written
    used = (
        ("Sector use", f"{min(moved / (32 * counters.sectors), 1):.0%}")
        if counters.sectors
        else None
    )
    conflicts = counters.bank_conflicts
    return figures(
        ("Read", size(counters.bytes_read)),
        ("Written", size(counters.bytes_written)),
        used,
        ("Bank conflicts", tag("span.bad", "▲ ", count(conflicts)) if conflicts else "0"),
        ("Barriers", count(counters.barriers)),
        ("Divergent branches", count(counters.divergent_branches)),
        ("Atomics", count(counters.atomics)) if counters.atomics else None,
    )


def _limits(kernel: Kernel) -> Limits:
    from arrkernel.runtime.targets import device_for

    return device_for("cuda").limits if kernel.event.target == "cuda" and kernel.count else Limits()


def _rounded(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def totals(launch: Launch) -> tuple[int, int]:
    """Its blocks, and the threads of each."""
    return math.prod(launch.grid or ()), math.prod(launch.block or ())
