"""A generated kernel as two cells to edit: its CUDA, and the Python that launches it."""

import json
import re
from typing import Any

import numpy as np

from arrgpu.view.markup import Html, join, tag
from arrgpu.view.model import CellRun, Kernel, final_program, planned_launches
from arrkernel import ir
from arrkernel.cuda import signatures
from arrkernel.cuda.kernels.text import header_for
from arrkernel.cuda.nvrtc import HEADER_NAME
from arrkernel.library.device_array import DeviceArray
from arrkernel.runtime.offload import Preview

_BATCH = "apputils:run-all-enabled"


def cells(run: CellRun, kernel: Kernel) -> tuple[str, str]:
    launch = _planned(run, kernel)
    target = " --target sim" * (kernel.event.target == "sim")
    assert kernel.region is not None
    inputs = {param.name for param in final_program(kernel.region).params}
    call = _call(launch, run.namespace, inputs)
    return f"%%arrgpu --cuda{target}\n{_with_include(launch.source).rstrip()}", call


def _with_include(source: str) -> str:
    """One line in place of the primitives, so that the cell starts with the kernel."""
    header = header_for(source)
    include = f"#include <{HEADER_NAME}>  // The primitives, which the Kernels tab lists.\n"
    return include + source.removeprefix(header) if header and source.startswith(header) else source


def _planned(run: CellRun, kernel: Kernel) -> Any:
    """Only a planned launch knows its arguments."""
    assert kernel.region is not None
    if kernel.letter:
        return kernel.event
    planned = planned_launches(kernel.region, run.report.fused)
    same = [launch for launch in planned if launch.source == kernel.event.source]
    alike = [launch for launch in planned if launch.name == kernel.event.name]
    if not alike:
        raise LookupError("the kernel was made for sizes that only the run could tell")
    return (same or alike)[0]


def _call(launch: Preview, namespace: dict[str, Any], inputs: set[str]) -> str:
    """Arguments go in a dictionary, and arrays are copies, so that no variable is overwritten."""
    parameters = signatures.signature(launch.source, launch.name).parameters
    declared = launch.source.rpartition(f"{launch.name}(")[2].partition(")")[0]
    names = re.findall(r"(\w+)\s*(?:,|$)", declared)
    lines = ["import numpy as np", "", "arguments = {"]
    for name, parameter, argument in zip(names, parameters, launch.arguments):
        value = _spelled(argument, parameter, namespace, inputs)
        lines.append(f'    "{name}": {value}')
    shape = f"grid={launch.grid}, block={launch.block}, shared={launch.shared}"
    return "\n".join([*lines, "}", f"{launch.name}(*arguments.values(), {shape})"])


def _spelled(
    argument: Any, parameter: signatures.Parameter, namespace: dict[str, Any], inputs: set[str]
) -> str:
    if not parameter.is_pointer:
        is_plain = isinstance(argument, int) or np.isfinite(argument)
        return f"{argument!r}," if is_plain else f'float("{argument}"),'
    if not isinstance(argument, ir.Array):
        return "np.zeros(1, np.int32),"
    shape = [n.estimate() for n in argument.shape]
    reach = 1 + sum(abs(step.estimate()) * (n - 1) for n, step in zip(shape, argument.strides))
    dtype, name = parameter.dtype or argument.dtype, argument.name
    is_input = parameter.is_const or name in inputs
    variable = namespace.get(name)
    if isinstance(variable, np.ndarray | DeviceArray) and variable.flags.forc:
        on_host = name if isinstance(variable, np.ndarray) else f"np.asarray({name})"
        if (variable.size, variable.dtype) == (reach, dtype):
            return f"np.array({name})," if is_input else f"np.zeros_like({on_host}),"
    return f"np.zeros({reach}, np.{dtype.name})," + "  # An input: fill it in." * is_input


def button(cuda: str, call: str) -> Html:
    """JupyterLab and Notebook run the commands that an element names. Elsewhere, copy the text."""
    new_cell = ["notebook:insert-cell-below", "notebook:replace-selection"]
    # All commands of a batch get the same arguments, so the second cell has a batch of its own.
    second = {"commands": [*new_cell, "notebook:move-cursor-up"], "args": {"text": call}}
    commands = {"commands": [*new_cell, _BATCH], "args": {"text": cuda, **second}}
    return join(
        tag(
            "button.insert",
            "Edit in a new --cuda cell",
            data_commandlinker_command=_BATCH,
            data_commandlinker_args=json.dumps(commands),
            data_lm_suppress_shortcuts="true",
        ),
        tag(
            "details.fold.by-hand",
            tag("summary", "Edit in a new --cuda cell: click each text to select it, and copy"),
            tag("pre.code.all", cuda),
            tag("pre.code.all", call),
        ),
    )
