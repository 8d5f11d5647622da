"""The `%%arrgpu` cell magic. The compiler is imported by the first cell, not with the extension."""

import argparse
import contextlib
import functools
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from arrkernel.errors import CompileError, TargetError

if TYPE_CHECKING:
    from arrgpu.handwritten import Launches
    from arrkernel.runtime.cells import Cell
    from arrkernel.runtime.options import Options
    from arrkernel.runtime.runs import Run

_NOT_FOR_CUDA = ("out", "keep", "strict", "check", "time", "no_fuse")


@magics_class
class ArrgpuMagics(Magics):
    shell: Any
    launches: "Launches | None" = None  # Of hand-written kernels, once a cell has defined one.

    @magic_arguments(name="%arrgpu")  # IPython adds the other per cent sign.
    @argument(
        "--target",
        metavar="auto|cuda|cpu|sim",
        help="Where to run. cuda: the GPU. cpu: native threads and SIMD. sim: the GPU's kernels in"
        " a simulator. auto: cuda if a GPU works, else cpu. Default: $ARRKERNEL_TARGET, else auto.",
    )
    @argument(
        "--out",
        metavar="a,b",
        nargs="+",
        help="Bind only these names, so that the cell's other arrays need not be written.",
    )
    @argument("--keep", action="store_true", help="Leave array results on the device.")
    @argument(
        "--strict",
        action="store_true",
        help="Raise CompileError where array work would fall back to Python.",
    )
    @argument(
        "--check",
        action="store_true",
        help="Run each compiled region in Python too, and raise Mismatch if they disagree.",
    )
    @argument(
        "--time",
        action="store_true",
        help="Repeat each region, compiled and in Python, and show the median times.",
    )
    @argument("--no-fuse", action="store_true", help="Turn fusion off, to see what it buys.")
    @argument("--quiet", action="store_true", help="Show nothing but the cell's own output.")
    @argument(
        "--cuda",
        action="store_true",
        help="The cell is CUDA C++. Each __global__ function becomes a Python callable:"
        " kernel(*args, grid=, block=, shared=0).",
    )
    @cell_magic
    def arrgpu(self, line: str, cell: str) -> Any:
        """Compile a NumPy cell and run it on the GPU, or on all cores if there is none.

        Afterwards the notebook is as plain Python would have left it. Whatever cannot be compiled
        runs as Python, in order. `arrkernel.last_run()` has the report shown under the cell.
        """
        try:
            arguments = _parsed(line)
            if not cell.strip():
                raise UsageError("%%arrgpu has no code to run: put it on the lines that follow")
            if arguments.cuda:
                return self._define_kernels(cell, arguments)
            with self._preparing(cell, arguments) as (code, given, is_silent):
                value = code.run(*given)
            return None if is_silent else value
        except BaseException as error:
            _shorten(error)
            raise

    async def run_awaiting(self, line: str, cell: str) -> Any:
        """The magic, for a cell with a top-level `await`."""
        try:
            arguments = _parsed(self.shell.var_expand(line))
            with self._preparing(cell, arguments, may_await=True) as (code, given, is_silent):
                value = await code.run_awaiting(*given)
            return None if is_silent else value
        except BaseException as error:
            _shorten(error)
            raise

    @contextlib.contextmanager
    def _preparing(
        self, text: str, arguments: argparse.Namespace, may_await: bool = False
    ) -> Iterator[tuple["Cell", tuple[Any, ...], bool]]:
        """The cell, what to run it with, and whether its value goes undisplayed."""
        from arrgpu.cells import prepared
        from arrkernel.runtime.cells import UnboundOutput
        from arrkernel.runtime.options import Options

        options = Options(
            target=arguments.target,
            strict=arguments.strict,
            fuse=not arguments.no_fuse,
            keep=arguments.keep,
            check=arguments.check,
            time=arguments.time,
            retain=not arguments.quiet,
        )
        cell, is_silent = prepared(self.shell, text, arguments.out, may_await)
        try:
            if arguments.quiet:
                yield cell, (self.shell.user_ns, options), is_silent
            else:
                with self._viewing(options) as show:
                    yield cell, (self.shell.user_ns, options, show), is_silent
        except UnboundOutput as error:
            raise UsageError(f"--out: {error}") from None

    @contextlib.contextmanager
    def _viewing(self, options: "Options") -> Iterator[Callable[["Run"], None]]:
        from arrgpu.output import show_report
        from arrgpu.progress import Progress
        from arrkernel.runtime.targets import device_for, resolve_target
        from arrkernel.runtime.variants import compiling

        def show(run: "Run") -> None:
            waiting.close()
            for notice in run.report.notices:
                print(notice, file=sys.stderr)
            show_report(self.shell, run.report, self.launches.calls if self.launches else None)

        with contextlib.ExitStack() as waiting:
            progress = waiting.enter_context(Progress(self.shell, lambda: compiling.is_active))
            if options.asked_target == "sim":
                waiting.enter_context(
                    progress.following(device_for(resolve_target(options.target)))
                )
            yield show

    def _define_kernels(self, source: str, arguments: argparse.Namespace) -> None:
        from arrgpu.handwritten import Launches, ShownKernel
        from arrgpu.output import show_definitions
        from arrgpu.progress import Progress
        from arrkernel.runtime.handwritten import cuda_kernel, kernel_names

        with contextlib.nullcontext() if arguments.quiet else Progress(self.shell, lambda: True):
            names = kernel_names(source)
            if not names:
                raise UsageError("this --cuda cell defines no __global__ function")
            kernels = {name: cuda_kernel(source, name, arguments.target) for name in names}
        if arguments.quiet:
            self.shell.user_ns.update(kernels)
            return
        self.launches = self.launches or Launches(self.shell)
        shown = {name: ShownKernel(kernel, self.launches) for name, kernel in kernels.items()}
        self.shell.user_ns.update(shown)
        show_definitions(self.shell, source, names, shown[names[0]].target)

    def close(self) -> None:
        if self.launches:
            self.launches.close()
        if output := sys.modules.get("arrgpu.output"):
            output.close_views()


@functools.lru_cache(maxsize=64)
def _parsed(line: str) -> argparse.Namespace:
    arguments = parse_argstring(ArrgpuMagics.arrgpu, line.partition("#")[0])
    if arguments.cuda and (given := [name for name in _NOT_FOR_CUDA if getattr(arguments, name)]):
        raise UsageError(f"--{given[0].replace('_', '-')} is for Python cells, not for --cuda")
    if arguments.out is not None:
        names = unicodedata.normalize("NFKC", " ".join(arguments.out)).replace(",", " ").split()
        if wrong := [name for name in names or [""] if not name.isidentifier()]:
            raise UsageError(f"--out takes names of variables, as in --out a,b, not {wrong[0]!r}")
        arguments.out = frozenset(names)
    return arguments


def _shorten(error: BaseException) -> None:
    """Show the user's frames alone; and for our own refusals, which name their line, no frames."""
    from arrkernel.runtime.tracebacks import hide_our_frames

    hide_our_frames(error, __file__.removesuffix("magic.py"), contextlib.__file__)
    if isinstance(error, TargetError | CompileError) and error.__cause__ is None:
        lines = f"{type(error).__name__}: {error}".splitlines()
        error._render_traceback_ = lines.copy  # type: ignore[union-attr]
