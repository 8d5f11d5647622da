"""A program compiled for a CUDA device: how arguments get in, and results and failures get out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from arrkernel.cuda.device import Device
from arrkernel.ir import (
    Aliases,
    Array,
    Program,
    Rewriter,
    dense_strides,
    written_params,
)
from arrkernel.ir.memory import address_of
from arrkernel.library.device_array import DeviceArray, byte_span, on_host
from arrkernel.lower.executable import Copy, Launch
from arrkernel.runtime.offload.buffers import (
    VECTOR_BYTES,
    Arrival,
    Buffer,
    Layout,
    admit,
    deliver,
)
from arrkernel.runtime.offload.calls import (
    CpuCode,
    closed,
    host_steps,
)
from arrkernel.runtime.offload.planning import planned
from arrkernel.runtime.offload.script import Script
from arrkernel.runtime.offload.steps import CpuCall
from arrkernel.runtime.offload.text import Text
from arrkernel.runtime.offload.transport import Transport
from arrkernel.runtime.targets import device_for, needs_waiting

_NONE: frozenset[Array] = frozenset()
_CONVERSIONS = {"b": "bool", "i": "int", "u": "int", "f": "float"}


def compile_for_device(
    program: Program, target: str, keep: bool = False, merge: bool = True
) -> "DeviceExecutable":
    """With `keep`, new arrays stay on the device, as they do whenever an argument is there.
    Without `merge`, small sweeps do not share launches."""
    return DeviceExecutable(program, device_for(target), keep, merge)


class DeviceExecutable:
    """An `Executable`. Its code is made for a *variant*: which array arguments are misaligned, and
    which are *packed*, that is, copied up without the wide gaps between their elements."""

    def __init__(self, program: Program, device: Device, keep: bool, merge: bool) -> None:
        self._program = program
        self._device = device
        self._keep = keep
        self._merge = merge
        self._arrays = [param for param in program.params if isinstance(param, Array)]
        self._written = written_params(program)
        self._overlapping = frozenset().union(*program.overlaps)
        aliases = Aliases(program)
        self._sparse = frozenset(
            array
            for array in self._arrays
            if _has_wide_gaps(array)
            and aliases.is_alone(array)
            and array not in program.body.results
        )
        self._unpack = _argument_reader(program)
        self._variants: dict[Any, Callable[..., Any]] = {}
        self._latest = Transport(device)
        self._uses_cpu = False
        self._variant(self._sparse, _NONE)

    def _variant(self, packed: frozenset[Array], misaligned: frozenset[Array]) -> Any:
        key = packed, misaligned | self._overlapping
        if key not in self._variants:
            self._variants[key] = self._compile(_with_packed(self._program, packed), key[1])
        return self._variants[key]

    def _compile(self, program: Program, misaligned_params: frozenset[Array]) -> Callable[..., Any]:
        host, code = planned(program, self._merge, misaligned_params, self._device.limits)
        for kernels in code.values():
            kernels.load(self._device)
        for call in host_steps(host.body):
            if isinstance(call, CpuCall):
                code[call] = CpuCode(closed(program.name, call.body, host.aliases))
                self._uses_cpu = True
        params = sorted(program.params, key=lambda param: not isinstance(param, Array))
        return Script(host.slots, code).build(params, host.body)

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        device = self._device
        remote = [value for value in arguments if type(value) is DeviceArray]
        must_wait = False
        for array in remote:
            if array.device is not device:
                return on_host(self.run, arguments, {})
            must_wait = must_wait or needs_waiting(array)
        with device:
            transport = self._latest = Transport(device)
            try:
                if len(remote) == len(self._arrays):
                    results = self._run_in_place(transport, arguments, remote)
                else:
                    results = self._run_with_copies(transport, arguments)
                delivered = deliver(results, self._keep or bool(remote))
                if must_wait:
                    device.synchronize()
            except BaseException as error:
                transport.forget_scratch()
                if isinstance(error, KeyboardInterrupt):
                    _stop_kernels(device)
                raise
        return delivered

    def _run_in_place(
        self, transport: Transport, arguments: tuple[Any, ...], arrays: list[DeviceArray]
    ) -> list[Any]:
        """The quick way: arrays that never leave the device need no care, even if they overlap."""
        pointers: list[Any] = []
        misaligned = _NONE
        for param, array in zip(self._arrays, arrays):
            pointers += Buffer(transport, param.name, 0).lent(array.address, [array]), 0
            if array.address % VECTOR_BYTES:
                misaligned |= {param}
        function = self._variant(_NONE, misaligned)
        if self._uses_cpu:  # A new variant may be the first that does.
            return self._run_with_copies(transport, arguments)
        return function(transport, *pointers, *self._unpack(*arguments)[0])

    def _run_with_copies(self, transport: Transport, arguments: tuple[Any, ...]) -> list[Any]:
        values, given = self._unpack(*arguments)
        arrivals, packed = [], {}
        for param, (array, layout) in zip(self._arrays, given):
            if param in self._sparse and type(array) is not DeviceArray:
                original = layout.over(array, address_of(array)).transpose(param.order)
                array = original.copy()
                layout = Layout(param.dtype, (array.size,), (1,))
                packed[param] = original, array
            arrivals.append(Arrival(param.name, array, layout, param in self._written))
        pointers = admit(transport, arrivals)
        misaligned = frozenset(
            param
            for param, (buffer, at) in zip(self._arrays, pointers)
            if (buffer.address + at) % VECTOR_BYTES
        )
        function = self._variant(frozenset(packed), misaligned)
        results = function(transport, *[part for each in pointers for part in each], *values)
        for param, (buffer, _) in zip(self._arrays, pointers):
            if param in self._written:
                buffer.go_home()
                if param in packed:
                    np.copyto(*packed[param])
        return results

    @property
    def omitted_events(self) -> int:
        """How many events of the latest run's long loops were not kept."""
        return self._latest.omitted

    def events(self) -> list[Launch | Copy]:
        return [self._record(*e) if type(e) is tuple else e for e in self._latest.events]

    def _record(self, launched: Any, grid: Any, shared: int, completion: Any) -> Launch:
        return Launch(
            target=self._device.target,
            seconds=completion.seconds,
            counters=completion.counters,
            completion=completion,
            **launched.described(grid, shared),
        )


def _argument_reader(program: Program) -> Callable[..., Any]:
    """A function from the arguments to their Python numbers and (array, layout) pairs."""
    text = Text()
    scalars, arrays = [], []
    for param in program.params:
        name = text.name(param)
        if isinstance(param, Array):
            arrays.append(f"({name}, {text.layout(param)})")
        else:
            exact = text.typed(param) if param.dtype == np.float32 else name
            text.line(f"{name} = {_CONVERSIONS[param.dtype.kind]}({exact})")
            scalars.append(name)
    text.line(f"return [{', '.join(scalars)}], [{', '.join(arrays)}]")
    return text.function([text.name(param) for param in program.params])


def _has_wide_gaps(array: Array) -> bool:
    shape, strides = (tuple(a.estimate() for a in atoms) for atoms in (array.shape, array.strides))
    low, high = byte_span(shape, strides, 1)
    return high - low > 2 * array.size.estimate() > 0


def _with_packed(program: Program, packed: frozenset[Array]) -> Program:
    if not packed:
        return program
    dense = {a: Array(a.name, a.dtype, a.shape, dense_strides(a.shape, a.order)) for a in packed}
    params = tuple(dense.get(param, param) for param in program.params)  # type: ignore[arg-type]
    return replace(Rewriter(values=dense).program(program), params=params)


def _stop_kernels(device: Device) -> None:
    signal = device.signal_word()[1]
    signal[...] = 1
    try:
        device.synchronize()
    finally:
        signal[...] = 0
