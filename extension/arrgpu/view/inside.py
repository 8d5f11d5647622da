"""The tab "Inside a block": counters by line, one warp's addresses, and a block's phases."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from arrgpu.view.code import Row, highlighted, lines_of, listing
from arrgpu.view.kernels import WARP, counted, cuda_rows
from arrgpu.view.markup import (
    Html,
    count,
    figures,
    heading,
    join,
    note,
    plural,
    shorten,
    size,
    svg,
    tag,
    warning,
)
from arrgpu.view.model import CellRun, Kernel
from arrkernel.cuda.device import Counters
from arrkernel.lower.executable import Launch

if TYPE_CHECKING:
    from arrkernel.sim import Access, Phase

_COLUMNS = {
    "instructions": ("Instr.", "instructions, by each thread"),
    "bytes_read": ("Read", "from global memory"),
    "bytes_written": ("Wrote", "to global memory"),
    "sectors": ("Sectors", "of 32 bytes, which global memory moves whole"),
    "shared_accesses": ("Shared", "memory accesses, by each warp"),
    "bank_conflicts": ("Confl.", "extra turns for bank conflicts"),
    "barriers": ("Sync", "barriers, by each block"),
    "divergent_branches": ("Div.", "branches at which a warp diverged"),
    "atomics": ("Atomic", "operations"),
    "polls": ("Polls", "volatile or acquiring loads"),
}
_LINES_BEFORE, _LINES_AFTER = 3, 1  # Shown around a barrier.
_SECTOR, _WORD, _BANKS = 32, 4, 32
_LANE_PITCH, _LEFT, _LANES_TOP, _TARGETS_TOP = 26, 64, 6, 112
_ALWAYS_SHOWN_ROWS, _MOST_ROWS = 8, 36  # Of 32 elements, of one shared array.


def counters(run: CellRun, kernel: Kernel, is_brief: bool) -> Html:
    """A brief listing leaves out the lines that only compute."""
    by_line, totals = kernel.event.completion.line_counters, kernel.event.counters
    columns = [name for name in _COLUMNS if getattr(totals, name)]
    most = {name: max(getattr(each, name) for each in by_line.values()) for name in columns}
    rows = cuda_rows(run, kernel)
    counted_lines = sorted(by_line.keys() - {0}) or [1, len(rows)]
    rows = rows[counted_lines[0] - 1 : counted_lines[-1]]
    if is_brief:
        events = [name for name in columns if name != "instructions"]
        busy = {n for n, found in by_line.items() if any(getattr(found, name) for name in events)}
        rows = [Row(row.text.strip(), row.number, row.links) for row in rows if row.number in busy]
    for row in rows:
        found = by_line.get(row.number, Counters())
        row.lead = [_cell(name, found, most[name]) for name in columns]
    titles = [tag("span.n", _COLUMNS[name][0]) for name in columns]
    head = Row("", kind="head", lead=titles)
    meanings = [[tag("b", _COLUMNS[name][0]), f" {_COLUMNS[name][1]}. "] for name in columns]
    return join(
        counted(totals),
        tag("div.counters", listing([head, *rows], "cuda", "Counters by line")),
        tag("p.note.legend", "Summed over the grid. ", meanings),
    )


def _cell(name: str, found: Counters, most: int) -> Html:
    value = getattr(found, name)
    if not value:
        return tag("span.n")
    is_wasteful = name == "sectors" and found.bytes_read + found.bytes_written < value * _SECTOR / 2
    is_bad = name == "bank_conflicts" or (is_wasteful and value > most / 10)
    text = size(value) if name.startswith("bytes") else count(value)
    return tag("span.n" + ".bad" * is_bad, "▲" * is_bad, text, style=f"--share:{value / most:.0%}")


def _quoted(launch: Launch, line: int) -> Html:
    lines = lines_of(launch.source)
    text = lines[line - 1].strip() if 0 < line <= len(lines) else ""
    return tag("div.quote", tag("i", f"CUDA line {line} "), tag("code", highlighted(text, "cuda")))


def _around(launch: Launch, line: int) -> Html:
    """Always as many lines, so that what follows stays still while the slider moves."""
    lines = dict(enumerate(lines_of(launch.source), 1))
    rows = [
        Row(lines.get(n, ""), n if n in lines else "", kind="here" * (n == line))
        for n in range(line - _LINES_BEFORE, line + _LINES_AFTER + 1)
    ]
    return tag("div.excerpt", listing(rows, "cuda", f"The block has reached line {line}"))


def access_label(launch: Launch, access: "Access") -> str:
    cost = plural(access.sectors, "sector")
    if access.space == "shared":
        cost = plural(access.bank_conflicts, "conflict")
    line = access.line
    text = lines_of(launch.source)[line - 1].strip() if line else access.opcode
    return f"line {line}, {access.space} {access.kind}, {cost}: {shorten(text, 48)}"


def costliest(accesses: Sequence["Access"]) -> int:
    """The position of the access that wastes most."""

    def waste(access: "Access") -> int:
        return (
            access.bank_conflicts if access.space == "shared" else access.sectors - _fewest(access)
        )

    return max(range(len(accesses)), key=lambda position: waste(accesses[position]))


def _fewest(access: "Access") -> int:
    return math.ceil(len(set(access.offsets) - {None}) * access.nbytes / _SECTOR)


def addresses(launch: Launch, access: "Access") -> Html:
    lanes = {lane: offset for lane, offset in enumerate(access.offsets) if offset is not None}
    tiles = [("Lanes taking part", f"{len(lanes)} of {WARP}"), ("Each moves", size(access.nbytes))]
    if access.space == "shared":
        extra = access.bank_conflicts
        tiles += [("Array", access.array), ("Bank conflicts", str(extra))]
        shapes, height = _banks(lanes, access.nbytes)
        verdict = "No conflict: lanes use different banks, or share a word."
        if extra:
            verdict = (
                "Lanes want different words of one bank, and a bank serves one word at a time. The"
                f" warp needs {plural(extra, 'more turn')} than it might."
            )
    else:
        extra = access.sectors - _fewest(access)
        used = len(set(lanes.values())) * access.nbytes / (_SECTOR * access.sectors)
        tiles += [("32-byte sectors", str(access.sectors)), ("Of their bytes, used", f"{used:.0%}")]
        shapes, height = _sectors(lanes, access.nbytes)
        verdict = "Coalesced: no fewer sectors could hold these bytes."
        if extra > 0:
            verdict = f"Not coalesced: {plural(_fewest(access), 'sector')} could hold these bytes."
    squares = [
        tag(
            "g.lane" if lane in lanes else "g.lane.idle",
            tag("title", f"lane {lane}: " + (f"byte {lanes[lane]:,}" if lane in lanes else "idle")),
            tag("rect", x=_lane_centre(lane) - 11, y=_LANES_TOP, width=22, height=22, rx=5),
            tag("text.small", lane, x=_lane_centre(lane), y=_LANES_TOP + 15),
        )
        for lane in range(WARP)
    ]
    label = tag("text.small.end", "lanes", x=_LEFT - 8, y=_LANES_TOP + 15)
    return join(
        _quoted(launch, access.line),
        figures(*tiles),
        svg(_LEFT + WARP * _LANE_PITCH + 6, height, verdict, label, shapes, squares),
        warning(verdict) if extra > 0 else note(tag("span.good", "✓ "), verdict),
    )


def _lane_centre(lane: int) -> float:
    return _LEFT + (lane + 0.5) * _LANE_PITCH


def _wire(lane: int, x: float, kind: str = "") -> Html:
    start = _lane_centre(lane)
    curve = f"M{start:.0f} {_LANES_TOP + 22}C{start:.0f} 70 {x:.0f} 70 {x:.0f} {_TARGETS_TOP}"
    return tag(f"path.wire.{kind}", d=curve)


def _sectors(lanes: dict[int, int], nbytes: int) -> tuple[list[Html], int]:
    """The sectors that were touched, in order, with the wanted bytes filled in and gaps marked."""
    touched = sorted({offset // _SECTOR for offset in lanes.values()})
    pitch = min(WARP * _LANE_PITCH / len(touched), 8 * _LANE_PITCH)
    lefts = {sector: _LEFT + position * pitch + 3 for position, sector in enumerate(touched)}
    width, top = pitch - 6, _TARGETS_TOP
    shapes = [tag("text.small.end", "sectors", x=_LEFT - 8, y=top + 20)]
    shapes.append(tag("text.small.end", "at byte", x=_LEFT - 8, y=top + 48))
    every = math.ceil(60 / pitch)
    for position, (sector, left) in enumerate(lefts.items()):
        shapes.append(tag("rect.sector", x=left, y=top, width=width, height=30))
        if position % every == 0:
            shapes.append(tag("text.small.start", f"{sector * _SECTOR:,}", x=left, y=top + 48))
        if position and sector - 1 not in lefts:
            shapes.append(tag("path.gap", d=f"M{left - 3:.0f} {top - 3}v36"))
    for lane, offset in lanes.items():
        left = lefts[offset // _SECTOR] + offset % _SECTOR / _SECTOR * width
        wanted = nbytes / _SECTOR * width
        shapes.append(tag("rect.wanted", x=left, y=top, width=wanted, height=30))
        shapes.append(_wire(lane, left + wanted / 2))
    return shapes, top + 56


def _banks(lanes: dict[int, int], nbytes: int) -> tuple[list[Html], int]:
    """Below each bank, a pile of the different words that are wanted from it."""
    span = max(nbytes // _WORD, 1)
    words = {offset // _WORD + part for offset in lanes.values() for part in range(span)}
    piles = Counter(word % _BANKS for word in words)
    top, tallest = _TARGETS_TOP, max(piles.values())
    fair, step = math.ceil(len(words) / _BANKS), min(14.0, 130 / tallest)
    shapes = [tag("text.small.end", "banks", x=_LEFT - 8, y=top + 15)]
    shapes.append(tag("text.small.end", "words", x=_LEFT - 8, y=top + 38))
    for bank in range(_BANKS):
        x, pile = _lane_centre(bank), piles[bank]
        shapes.append(tag("rect.sector", x=x - 11, y=top, width=22, height=22))
        shapes.append(tag("text.small", bank, x=x, y=top + 15))
        for level in range(pile):
            kind = "rect.wanted.bad" if level >= fair else "rect.wanted"
            shapes.append(tag(kind, x=x - 11, y=top + 26 + level * step, width=22, height=step))
        if pile > fair:
            shapes.append(tag("text", f"×{pile}", x=x, y=top + 42 + pile * step))
    for lane, offset in lanes.items():
        bank = offset // _WORD % _BANKS
        shapes.append(_wire(lane, _lane_centre(bank), "bad" * (piles[bank] > fair)))
    return shapes, int(top + 50 + tallest * step)


def phase(launch: Launch, position: int) -> Html:
    """The block as it reaches a barrier, or its end."""
    trace = launch.completion.trace
    now = trace.phases[position]
    before = trace.phases[position - 1].shared if position else {}
    barriers = sum(not each.is_last for each in trace.phases)
    title = "At the block’s end" if now.is_last else f"At barrier {position + 1} of {barriers}"
    arrays = [
        _shared(name, trace.dtypes[name], values, before.get(name))
        for name, values in now.shared.items()
        if values
    ]
    return join(
        heading(title, f"block {trace.block}"),
        _around(launch, now.line),
        arrays or note("This kernel uses no shared memory."),
        _threads(now, trace.threads),
        not trace.phases[-1].is_last and note(f"The trace ends at barrier {barriers}."),
    )


def _threads(now: "Phase", threads: int) -> Html:
    readers, writers, live = set(now.readers), set(now.writers), set(now.live)

    def state(thread: int) -> tuple[str, str]:
        if thread in writers:
            return "wrote", "W"
        if thread in readers:
            return "read", "r"
        return ("idle", "·") if now.is_last or thread in live else ("idle", "×")

    cells = [tag(f"span.{kind}", sign) for kind, sign in map(state, range(threads))]
    remark = [
        f"{len(now.active):,} of {threads:,} touched memory since the last barrier",
        _key(("wrote", "W", "wrote"), ("read", "r", "only read"), ("idle", "·", "neither")),
        len(live) < threads and not now.is_last and _key(("idle", "×", "has returned")),
    ]
    rows = _rows(cells, WARP, lambda start: f"warp {start // WARP}")
    return join(heading("Threads", remark), tag("div.cells.threads", rows, style="--columns:32"))


def _key(*entries: tuple[str, str, str]) -> Html:
    """A sample of each kind of cell, and what it means."""
    return join(
        tag("span.key", " ", tag(f"span.sample.{kind}", sign), " ", meaning)
        for kind, sign, meaning in entries
    )


def _shared(name: str, dtype: str, values: Sequence[Any], before: Any) -> Html:
    """Larger values are darker."""
    old = before or [None] * len(values)
    changed = {n for n, pair in enumerate(zip(values, old)) if repr(pair[0]) != repr(pair[1])}
    starts = _rows_worth_showing(values, changed)
    places = [n for start in starts for n in range(start, min(start + WARP, len(values)))]
    sizes = {n: abs(values[n]) for n in places if values[n] and math.isfinite(values[n])}
    largest = max(sizes.values(), default=1)
    texts = {n: "·" if values[n] is None else _number(values[n]) for n in places}
    cells = [
        tag(
            "span.changed" if n in changed else "span.idle" if values[n] is None else "span",
            text,
            style=f"--share:{sizes[n] / largest:.0%}" if n in sizes else None,
        )
        for n, text in texts.items()
    ]
    is_narrow = len(values) >= WARP and all(len(text) <= 3 for text in texts.values())
    columns = WARP if is_narrow else WARP // 2
    remark = [
        f"{dtype}[{len(values):,}]",
        len(places) < len(values) and f", {len(places):,} shown",
        _key(("changed", f"{len(changed):,}", "changed"), ("idle", "·", "unwritten")),
    ]
    rows = _rows(cells, columns, lambda start: f"[{places[start]}]")
    return join(
        heading(f"Shared memory: {name}", remark),
        tag("div.cells.values", rows, style=f"--columns:{columns}"),
    )


def _rows_worth_showing(values: Sequence[Any], changed: set[int]) -> Sequence[int]:
    """Where each starts. A large array shows no unwritten rows, and changed ones before others."""
    starts = range(0, len(values), WARP)
    if len(starts) <= _ALWAYS_SHOWN_ROWS:
        return starts
    written = [n for n in starts if any(value is not None for value in values[n : n + WARP])]
    written.sort(key=lambda start: changed.isdisjoint(range(start, start + WARP)))
    return sorted(written[:_MOST_ROWS])


def _rows(cells: list[Html], columns: int, label: Any) -> list[Html]:
    starts = range(0, len(cells), columns)
    return [join(tag("i", label(start)), cells[start : start + columns]) for start in starts]


def _number(value: float) -> str:
    if isinstance(value, int) and abs(value) < 10**6:
        return str(value)
    if 0 < abs(value) < 1:
        return f"{value:.2f}" if abs(value) >= 0.01 else f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.0f}" if 1000 <= abs(value) < 10**6 else f"{value:.3g}".replace("e+0", "e")


def with_launch(kernel: Kernel, launch: Launch) -> Kernel:
    return dataclasses.replace(kernel, event=launch)
