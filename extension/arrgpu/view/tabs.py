"""Each tab's controls, and what they draw."""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets

from arrgpu.view import editable, fusion, inside, kernels, stages, sweep, timing
from arrgpu.view.controls import Controls, fill, on_change
from arrgpu.view.markup import Html, heading, join, note, progress, tag, warning
from arrgpu.view.model import CellRun, Kernel, place
from arrgpu.view.source import source_listing, source_tab
from arrkernel.runtime.report import RegionReport

Tab = Callable[[CellRun, Controls], Any]
_STEP_MILLISECONDS = 1200
_SIMULATED_AT_ONCE = 2**19  # Threads. A larger grid waits for a click.
_MADE_UP = (
    "A large input no longer exists, so made-up arrays stand in for the inputs. The values here,"
    " and any address or branch that depends on them, are not those of your run."
)


def tabs_of(run: CellRun) -> dict[str, Tab]:
    if run.is_handwritten:
        found: dict[str, Tab] = {"Source": _cuda_source}
    else:
        found = {"Source": lambda run, ui: ui.drawn(lambda: source_tab(run))}
    if run.regions:
        found |= {"Stages": _stages, "Fusion": _fusion}
    if run.kernels:
        found["Kernels"] = _kernels
    if any(kernel.count for kernel in run.kernels):
        found |= {"Timing": _timing, "Inside a block": _inside}
    return found


def _region_menu(run: CellRun, ui: Controls) -> Any:
    def label(region: RegionReport) -> str:
        where = place(region) + " of a function" * (region.file != run.report.file)
        return " ".join([where, "·", *(kernel.label for kernel in run.kernels_of(region)[:6])])

    return ui.menu("Region", [label(region) for region in run.regions])


def _short_source(run: CellRun, ui: Controls) -> Any:
    return ui.drawn(lambda: tag("div.short", source_listing(run, reasons=False)))


def _cuda_source(run: CellRun, ui: Controls) -> Any:
    def draw() -> Html:
        kernel = run.kernels[menu.value]
        cuda = tag("div.pane", heading("CUDA"), kernels.cuda_listing(run, kernel))
        ptx = tag(
            "div.pane", heading("PTX", "with CUDA line numbers"), kernels.ptx_listing(run, kernel)
        )
        return stages.side_by_side(cuda, ptx)

    several = len({kernel.event.source for kernel in run.kernels}) > 1
    menu = ui.menu("Kernel", [kernel.title for kernel in run.kernels[: None if several else 1]])
    return ui.column(ui.row(menu), ui.drawn(draw, menu))


def _stages(run: CellRun, ui: Controls) -> Any:
    menu = _region_menu(run, ui)
    stage = ui.switch(["front end"])
    stage.add_class("steps")
    beside = ui.switch(["IR and CUDA", "Before and after"])
    beside.add_class("right")

    def offer_stages() -> None:
        names = list(run.regions[menu.value].programs)
        stage.options = names
        stage.index = len(names) - 1

    def chosen() -> tuple[RegionReport, str]:
        region = run.regions[menu.value]
        is_offered = stage.value in region.programs
        return region, stage.value if is_offered else next(iter(region.programs))

    def draw_cuda() -> Html:
        return stages.cuda_pane(run, run.cuda_kernels(run.kernels_of(chosen()[0])))

    offer_stages()
    on_change(offer_stages, menu)
    earlier = ui.drawn(lambda: stages.earlier_pane(run, *chosen()), menu, stage)
    current = ui.drawn(lambda: stages.ir_pane(run, *chosen()), menu, stage)
    cuda = ui.drawn(draw_cuda, menu)
    panes = ui.column(current, cuda, kind="panes")

    def arrange() -> None:
        panes.children = (earlier, current) if beside.index else (current, cuda)

    on_change(arrange, beside)
    return ui.column(
        ui.row(menu, stage, beside),
        ui.drawn(lambda: stages.purpose(*chosen()), menu, stage),
        _short_source(run, ui),
        panes,
    )


def _fusion(run: CellRun, ui: Controls) -> Any:
    menu = _region_menu(run, ui)
    switch = ui.switch(["Fusion on", "Fusion off"], index=int(not run.report.fused))
    draw = lambda: fusion.comparison(run, run.regions[menu.value], fuse=switch.index == 0)
    return ui.column(ui.row(menu, switch), _short_source(run, ui), ui.drawn(draw, menu, switch))


def _kernels(run: CellRun, ui: Controls) -> Any:
    listed = [each for kernel in run.kernels for each in run.cuda_kernels([kernel]) or [kernel]]
    menu = ui.menu("Kernel", [kernel.title for kernel in listed])
    language = ui.switch(["CUDA", "PTX", *["CPU: LLVM", "CPU: assembly"] * bool(run.regions)])

    def draw_resources() -> Html:
        kernel = listed[menu.value]
        counters = kernel.event.counters
        return join(
            kernel.is_cuda and kernels.resources(kernel), counters and kernels.counted(counters)
        )

    def draw_button() -> Html:
        kernel = listed[menu.value]
        if not (kernel.is_cuda and kernel.region):
            return join()
        return editable.button(*editable.cells(run, kernel))

    def draw_code() -> Html:
        kernel = listed[menu.value]
        if language.index >= 2:
            if kernel.region is None:
                return note("A hand-written kernel has no CPU code.")
            return kernels.cpu_listing(run, kernel, as_assembly=language.index == 3)
        if not kernel.is_cuda:
            return note("This work is serial, so it runs on the CPU on every target.")
        if language.index:
            return kernels.ptx_listing(run, kernel)
        return kernels.cuda_listing(run, kernel, header=True)

    return ui.column(
        ui.row(menu),
        ui.drawn(lambda: kernels.description(listed[menu.value]), menu),
        ui.drawn(draw_resources, menu),
        ui.row(language, ui.drawn(draw_button, menu)),
        ui.drawn(draw_code, menu, language),
    )


def _timing(run: CellRun, ui: Controls) -> Any:
    race, chart = ui.html(timing.beside_numpy(run)), ui.html()

    def compare() -> Html:
        experiment = sweep.Experiment(run)
        return timing.comparison(experiment.at_own_size(), experiment.target, experiment.lines)

    def draw_sweep() -> Html:
        experiment, points = sweep.Experiment(run), []
        for point in experiment.at_growing_sizes():
            points.append(point)
            so_far = len(points) > 1 and timing.sweep_chart(points, experiment.target)
            chart.value = join(so_far, progress(f"Timed {point.elements:,} elements…"))
        return timing.sweep_chart(points, experiment.target)

    where = " on the CPU" * run.is_simulated
    buttons = ui.row(
        ui.button(f"Time beside NumPy{where}", lambda: fill(race, compare, "Timing both…")),
        ui.button(f"Sweep the size{where}", lambda: fill(chart, draw_sweep, "Timing both…")),
    )
    return ui.column(
        ui.drawn(lambda: timing.timeline(run)),
        ui.drawn(lambda: timing.throughput(run)),
        buttons if run.regions else None,
        race,
        chart,
    )


def _inside(run: CellRun, ui: Controls) -> Any:
    listed = [kernel for kernel in run.cuda_kernels(run.kernels) if kernel.count or kernel.letter]
    if not listed:
        return ui.html(note("This cell has no work for a GPU, so there is no block to look into."))
    return _Simulation(run, ui, listed).widget


def _weight(kernel: Kernel) -> int:
    """A guess at which kernel does the cell's real work."""
    return math.prod(kernels.totals(kernel.event)) * len(kernel.event.source)


class _Simulation:
    """The controls of "Inside a block". `kernel` is the traced launch, once there is one."""

    def __init__(self, run: CellRun, ui: Controls, listed: list[Kernel]) -> None:
        self.run, self.ui, self.listed = run, ui, listed
        self.kernel: Kernel | None = None
        self.menu = ui.menu("Kernel", [kernel.title for kernel in listed])
        self.menu.index = max(range(len(listed)), key=lambda position: _weight(listed[position]))
        self.brief = ui.make(ipywidgets.Checkbox, description="Hide arithmetic", indent=False)
        self.block = ui.make(ipywidgets.BoundedIntText, description="Block")
        self.warp = ui.make(ipywidgets.BoundedIntText, description="Warp")
        self.start = ui.button("Simulate", self.simulate)
        self.part = ui.switch(["Counters", "A warp’s addresses", "Barrier by barrier"])
        self.access = ui.menu("Access", [])
        self.slider = ui.make(ipywidgets.IntSlider, "stepper", description="Step", min=1, max=1)
        self.player = ui.make(ipywidgets.Play, "player", min=1, max=1, interval=_STEP_MILLISECONDS)
        ipywidgets.link((self.slider, "value"), (self.player, "value"))
        self.notice, self.page = ui.html(), ui.html()
        self.widget = ui.column(
            ui.row(self.part, self.menu, self.start),
            ui.row(self.brief, self.block, self.warp, self.access, self.player, self.slider),
            self.notice,
            self.page,
        )
        self.choose()
        on_change(self.choose, self.menu, self.block, self.warp)
        on_change(self.draw, self.part, self.access, self.slider, self.brief)

    def choose(self) -> None:
        blocks, threads = kernels.totals(self.listed[self.menu.value].event)
        self.block.max, self.warp.max = max(blocks - 1, 0), (threads - 1) // kernels.WARP
        self.kernel = None
        is_quick = blocks * threads <= _SIMULATED_AT_ONCE
        self.ui.show(self.start, not is_quick)
        if is_quick:
            self.simulate()
        else:
            self.draw()
            self.page.value = note(
                f"The simulator runs all {blocks * threads:,} threads, on copies of the inputs,"
                " which can take a while. Press Simulate."
            )

    def simulate(self) -> None:
        from arrgpu.view.probe import traced

        def report(name: str, done: int, blocks: int) -> None:
            self.page.value = progress(
                f"Simulating {name}: block {done:,} of {blocks:,}", done, blocks
            )

        def trace() -> Html:
            chosen = self.listed[self.menu.value]
            launch, is_made_up = traced(self.run, chosen, self.block.value, self.warp.value, report)
            self.notice.value = warning(_MADE_UP) if is_made_up else ""
            found = launch.completion.trace
            labels = [inside.access_label(launch, access) for access in found.accesses]
            self.ui.offer(self.access, labels, inside.costliest(found.accesses) if labels else 0)
            self.slider.max = self.player.max = max(len(found.phases), 1)
            self.kernel = inside.with_launch(chosen, launch)
            return join()

        self.kernel, self.notice.value = None, ""
        fill(self.page, trace, "Compiling for the simulator…")
        self.draw()

    def draw(self) -> None:
        kernel, part = self.kernel, self.part.index
        self.ui.show(self.access, bool(kernel and part == 1 and self.access.options))
        for control in (self.player, self.slider):
            self.ui.show(control, bool(kernel and part == 2 and self.slider.max > 1))
        self.ui.show(self.brief, part == 0)
        self.ui.show(self.warp, part == 1)
        self.ui.show(self.block, part > 0 and self.block.max > 0)
        if kernel:
            fill(self.page, lambda: self.markup(kernel))

    def markup(self, kernel: Kernel) -> Html:
        launch = kernel.event
        trace = launch.completion.trace
        if self.part.index == 0:
            return inside.counters(self.run, kernel, self.brief.value)
        if self.part.index == 2:
            return inside.phase(launch, self.slider.value - 1)
        if not trace.accesses:
            return note("This warp touches neither global nor shared memory.")
        return inside.addresses(launch, trace.accesses[self.access.value])
