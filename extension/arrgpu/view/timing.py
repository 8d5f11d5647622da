"""The Timing tab: where the cell's time went, beside the limit and beside NumPy."""

import math
from collections.abc import Sequence
from itertools import pairwise

from arrgpu.view import dataflow
from arrgpu.view.fusion import boxes_that_ran
from arrgpu.view.markup import (
    Html,
    count,
    duration,
    heading,
    hue,
    join,
    meter,
    note,
    plural,
    ratio,
    size,
    svg,
    table,
    tag,
    warning,
)
from arrgpu.view.model import Activity, CellRun, Kernel, place
from arrgpu.view.sweep import Point
from arrkernel.runtime.bandwidth import copy_bandwidth

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 600, 26, 236  # Of the sweep's plot.
NAMES = {"cpu": "CPU", "cuda": "GPU"}


def timeline(run: CellRun, most: int = 40) -> Html:
    report = run.report
    working = sum(activity.seconds for activity in run.activities)
    phases: dict[str, float] = {}
    for region in run.regions:
        for phase, seconds in region.compile_seconds.items():
            phases[phase] = phases.get(phase, 0.0) + seconds
    rest = max(report.seconds - report.compile_seconds - working, 0.0)
    spans = [(f"Compile: {phase}", "compile", seconds) for phase, seconds in phases.items()]
    spans.append(("Simulator" if run.is_simulated else "Kernels and copies", "work", working))
    is_timed = any(region.twin_seconds for region in run.regions)
    spans.append(("Python, and the repeats" if is_timed else "Python and overhead", "rest", rest))
    whole, clock, rows = sum(seconds for _, _, seconds in spans), 0.0, []
    for label, kind, seconds in spans:
        rows.append(_bar(label, kind, [(clock, clock + seconds)], whole, seconds))
        clock += seconds
    title = "All launches" if run.is_handwritten else "The whole cell"
    parts = [_caveat(run), heading(title, duration(whole)), tag("div.gantt", rows)]
    if len(run.activities) > 1:
        longest = set(sorted(run.activities, key=lambda each: -each.seconds)[:most])
        rows = [_activity(each, working) for each in run.activities if each in longest]
        remark = "in order, without the gaps between them"
        if len(longest) < len(run.activities):
            remark += f"; the {most} longest of {len(run.activities):,}"
        parts += [heading("Kernels and copies", remark), tag("div.gantt", rows)]
    return join(parts)


def _caveat(run: CellRun) -> Html:
    if run.is_simulated:
        return warning(
            tag("b", "These are the simulator’s times."),
            " They say nothing about a GPU. The traffic that it counts does.",
        )
    copying = sum(each.seconds for each in run.activities if not isinstance(each, Kernel))
    computing = sum(kernel.seconds for kernel in run.kernels)
    if copying <= computing:
        return join()
    return warning(
        tag("b", f"Copies dominate: {copying / (copying + computing):.0%} of the GPU’s time."),
        [" Keep arrays on the device with ", tag("code", "--keep"), " or "],
        [tag("code", "ark.to_device"), ", or do more work in one cell."],
    )


def _activity(activity: Activity, whole: float) -> Html:
    event = activity.event
    repeats = f" ×{activity.count:,}" * (activity.count > 1)
    if isinstance(activity, Kernel):
        label, kind = join(activity.badge, " ", event.name, repeats), hue(activity.number)
    else:
        way = "↑ Copy in" if event.to_device else "↓ Copy out"
        amount = tag("span.soft.whole", size(event.nbytes), repeats)
        label = join(way, " ", tag("code", event.name.partition(" of ")[0]), " ", amount)
        kind = "copy"
    return _bar(label, kind, activity.segments, whole, activity.seconds)


def _bar(
    label: str, kind: str, segments: Sequence[tuple[float, float]], whole: float, seconds: float
) -> Html:
    whole = whole or 1.0
    pieces = [
        tag("span", style=f"left:{start / whole:.1%};width:{(end - start) / whole:.1%}")
        for start, end in segments
    ]
    track = tag(f"span.track.{kind}", pieces)
    return tag("div", tag("span", label), " ", track, tag("b", duration(seconds)))


def throughput(run: CellRun) -> Html:
    """Each kernel's bytes a second beside a plain copy's; on the simulator, its traffic."""
    if run.is_simulated:
        return _counted_traffic(run)
    rows, limits = [], {}
    for kernel, nbytes in _traffic(run):
        target = kernel.event.target
        speed = nbytes / kernel.seconds
        limits[target] = limit = copy_bandwidth(target)
        share = join(meter(speed / limit, hue(kernel.number)), f" {speed / limit:.0%}")
        name = join(kernel.badge, " ", kernel.event.name)
        rows.append([name, size(nbytes), duration(kernel.seconds), f"{speed / 1e9:.3g}", share])
    if not rows:
        return join()
    measured = ", ".join(
        f"{limit / 1e9:.3g} GB/s on this {NAMES[t]}" for t, limit in limits.items()
    )
    return join(
        heading("Memory speed", f"a plain copy was measured at {measured}"),
        table(["Kernel", "Traffic", "Time", "GB/s", "Of the copy’s speed"], rows, "numbers"),
        note(
            "Traffic is worked out from the arrays’ sizes",
            any(kernel.call for kernel in run.kernels)
            and ", as if a hand-written kernel moved each of its arrays once",
            ". A small share means that arithmetic, start-up or fresh memory sets the pace; over"
            " 100% means that the data was in cache.",
        ),
    )


def _traffic(run: CellRun) -> list[tuple[Kernel, int]]:
    found = []
    for region in run.regions:
        boxes, kernels = boxes_that_ran(run, region), run.kernels_of(region)
        if any(kernel.is_cuda for kernel in kernels):
            alone = (box for box in boxes if len(box.owner) == 1)
            found += [(box.owner[0], box.nbytes * box.owner[0].count) for box in alone]
        else:
            found += [(kernel, dataflow.traffic(boxes) * kernel.count) for kernel in kernels]
    found += [(kernel, kernel.call.nbytes * kernel.count) for kernel in run.kernels if kernel.call]
    return [(kernel, nbytes) for kernel, nbytes in found if nbytes and kernel.seconds]


def _counted_traffic(run: CellRun) -> Html:
    rows = [
        [
            join(kernel.badge, " ", kernel.event.name),
            *map(size, (counters.bytes_read, counters.bytes_written, 32 * counters.sectors)),
            count(counters.instructions),
        ]
        for kernel in run.kernels[:40]
        if (counters := kernel.event.counters)
    ]
    header = ["Kernel", "Read", "Written", "In whole sectors", "Instructions"]
    return join(
        heading("Traffic", "counted at each kernel’s first launch"), table(header, rows, "numbers")
    )


def beside_numpy(run: CellRun) -> Html:
    """What --time measured."""
    parts = []
    for region in run.regions[:12]:
        if region.twin_seconds and region.median_seconds:
            remark = f"{place(region)}, median of repeats"
            ours = None if region.target == "sim" else region.median_seconds
            parts += [
                heading("Beside NumPy", remark),
                _race(region.twin_seconds, ours, region.target),
            ]
    return join(parts)


def _race(numpy: float, ours: float | None, target: str) -> Html:
    whole = max(numpy, ours or 0)
    rows = [_bar("NumPy", "rest", [(0, numpy)], whole, numpy)]
    if ours:
        label = join(f"{NAMES[target]}: ", tag("b", ratio(numpy / ours)), " NumPy’s speed")
        rows.append(_bar(label, "work", [(0, ours)], whole, ours))
    return tag("div.gantt", rows)


def comparison(point: Point, target: str, lines: str) -> Html:
    remark = f"{lines}, on copies of the variables as they are now; median of repeats"
    return join(heading("Beside NumPy", remark), _race(point.numpy, point.ours, target))


def crossover(points: Sequence[Point]) -> float | None:
    """The size from which compiled code stays ahead, if it is behind at some smaller one."""
    if points[-1].ours >= points[-1].numpy:
        return None
    for small, large in reversed(list(pairwise(points))):
        if small.ours >= small.numpy:
            behind, ahead = math.log(small.ours / small.numpy), math.log(large.numpy / large.ours)
            return small.elements * (large.elements / small.elements) ** (behind / (behind + ahead))
    return None


def sweep_chart(points: Sequence[Point], target: str) -> Html:
    """Time against size, both on logarithmic axes."""
    if len(points) < 2:
        return note("Only one size could be timed, so there is no curve to draw.")
    name, crossing = NAMES[target], crossover(points)
    if crossing:
        verdict = f"The {name} code wins from about {count(float(f'{crossing:.2g}'))} elements."
        verdict += " It also wins at the smallest size." * (points[0].ours < points[0].numpy)
    elif points[-1].ours < points[-1].numpy:
        verdict = f"The {name} code wins at every size tried."
    else:
        verdict = "NumPy wins at the largest size tried."
    rows = [
        [f"{p.elements:,}", duration(p.numpy), duration(p.ours), ratio(p.numpy / p.ours)]
        for p in points
    ]
    numbers = table(["Elements", "NumPy", name, "Speed-up"], rows, "numbers")
    return join(
        heading("Size sweep", "copies included" if target == "cuda" else None),
        note(tag("b", verdict)),
        _plot(points, name, crossing, verdict),
        tag("details.fold", tag("summary", plural(len(rows), "measurement")), numbers),
    )


def _plot(points: Sequence[Point], name: str, crossing: float | None, verdict: str) -> Html:
    times = [seconds for point in points for seconds in (point.numpy, point.ours)]
    low, high = math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 1
    first, last = (math.log10(point.elements) for point in (points[0], points[-1]))

    def x(elements: float) -> float:
        return _LEFT + 12 + (math.log10(elements) - first) / (last - first) * (_RIGHT - _LEFT - 24)

    def y(seconds: float) -> float:
        return _BOTTOM - (math.log10(seconds) - low) / (high - low) * (_BOTTOM - _TOP)

    parts = [tag("text.small", "elements in the largest input", x=(_LEFT + _RIGHT) / 2, y=274)]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(tag("path.grid", d=f"M{_LEFT} {y(tick):.0f}H{_RIGHT}"))
        parts.append(tag("text.small.end", duration(tick), x=_LEFT - 8, y=y(tick) + 4))
    for tick in (10.0**power for power in range(math.ceil(first), math.floor(last) + 1)):
        parts.append(tag("path.grid", d=f"M{x(tick):.0f} {_TOP}V{_BOTTOM}"))
        parts.append(tag("text.small", count(tick), x=x(tick), y=_BOTTOM + 18))
    if crossing:
        parts.append(tag("path.crossing", d=f"M{x(crossing):.0f} {_TOP - 4}V{_BOTTOM}"))
        parts.append(tag("text", "crossover", x=x(crossing), y=_TOP - 10))
    is_ahead = points[-1].ours < points[-1].numpy
    for label, kind, nudge in (("NumPy", "numpy", not is_ahead), (name, "ours", is_ahead)):
        places = [(x(point.elements), y(getattr(point, kind))) for point in points]
        marks = [
            tag("circle", cx=at, cy=up, r=4.5)
            if kind == "ours"
            else tag("rect", x=at - 4, y=up - 4, width=8, height=8)
            for at, up in places
        ]
        line = tag("polyline", points=" ".join(f"{at:.0f},{up:.0f}" for at, up in places))
        text = tag("text.start", label, x=_RIGHT + 4, y=places[-1][1] + (12 if nudge else -2))
        parts.append(tag(f"g.series.{kind}", line, marks, text))
    return svg(_RIGHT + 70, 282, f"Time against size. {verdict}", parts)
