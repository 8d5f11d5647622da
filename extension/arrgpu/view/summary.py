"""The one line that is always shown."""

from arrgpu.view.markup import Html, duration, join, plural, ratio, tag
from arrgpu.view.model import CellRun

_TARGETS = {"cpu": "CPU", "cuda": "GPU", "sim": "GPU simulator"}


def summary(run: CellRun) -> Html:
    target = tag("b.target", _TARGETS.get(run.report.target, run.report.target))
    facts = _of_a_definition(run) if run.kernels and not run.kernels[0].count else _of_a_run(run)
    return tag("span.summary", target, [[tag("i", " · "), fact] for fact in facts if fact])


def _of_a_definition(run: CellRun) -> list[Html | None]:
    names = [tag("code", kernel.event.name) for kernel in run.kernels[:6]]
    more = len(run.kernels) - len(names)
    listed = [[", " if position else "", name] for position, name in enumerate(names)]
    return [tag("span", "defined ", listed, more > 0 and f" and {more} more")]


def _of_a_run(run: CellRun) -> list[Html | None]:
    report, kernels = run.report, run.kernels
    launches = sum(kernel.count for kernel in kernels)
    work = tag("b", plural(len(kernels), "kernel") if kernels else "no kernels")
    if launches > len(kernels):
        work = join(work, f", {'over ' * bool(report.unlisted_calls)}{launches:,} launches")
    compiling = report.compile_seconds
    slow = len({fallback.line for fallback in report.fallbacks})
    checked = run.regions and all(region.checked for region in run.regions)
    return [
        tag("span", work, not report.fused and ", fusion off"),
        tag("span", _time(run)),
        tag("span.soft", f"{duration(compiling)} to compile") if compiling else None,
        _speedup(run),
        tag("span.good", "✓ agrees with NumPy") if checked else None,
        tag("span.bad", f"▲ {plural(slow, 'line')} ran as Python") if slow else None,
    ]


def _time(run: CellRun) -> Html:
    report = run.report
    timed = any(region.twin_seconds is not None for region in run.regions)
    if timed:  # The cell's own time is mostly that of the repeats.
        seconds = sum(region.seconds for region in run.regions)
    else:
        seconds = max(report.seconds - report.compile_seconds, 0.0)
    if run.is_simulated:
        return tag("span.soft", f"{duration(seconds)} to simulate (not GPU time)")
    if timed:
        return join(tag("b", duration(seconds)), " in compiled code")
    inside = sum(kernel.seconds for kernel in run.kernels) * (not report.unlisted_calls)
    is_telling = 0 < inside < 0.8 * seconds
    share = is_telling and tag("span.soft", f" ({duration(inside)} in kernels)")
    return join(tag("b", duration(seconds)), share)


def _speedup(run: CellRun) -> Html | None:
    pairs = [
        (region.twin_seconds * region.calls, region.median_seconds * region.calls)
        for region in run.regions
        if region.twin_seconds and region.median_seconds
    ]
    if not pairs or run.is_simulated:
        return None
    numpy, ours = map(sum, zip(*pairs))
    return tag("span", tag("b", ratio(numpy / ours)), " NumPy’s speed")
