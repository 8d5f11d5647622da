"""What a kernel asks of the host: `printf`, `malloc`, `free`, a failed `assert`, and `trap`."""

import re
import struct
import sys

import numpy as np

from arrkernel.sim.core.language import lanes_of
from arrkernel.sim.core.state import GLOBAL_WINDOW_BITS, LOCAL_REGION, SHARED_REGION
from arrkernel.sim.faults import Report
from arrkernel.sim.machine import Setup
from arrkernel.sim.memory import origin

OUTPUT_LIMIT = 2**20
HEAP_LIMIT = 8 * 2**20
_LEAST_BLOCK = 16
_LONGEST_STRING = 2**16
_CONVERSION = re.compile(
    r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t)?([diouxXcpsfFeEgGaA%])"
)


class Printer:
    """A launch's output. As on a GPU, it is bounded, and appears when the launch ends."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self.room = OUTPUT_LIMIT

    def write(self, text: str) -> None:
        self._parts.append(text[: self.room])
        self.room -= len(self._parts[-1])
        if not self.room:
            self._parts.append(f"\n[a launch prints at most {OUTPUT_LIMIT:,} characters]\n")

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def flush(self) -> None:
        if self._parts:
            sys.stdout.write(self.text)


class _Caller:
    """One thread's view of memory."""

    def __init__(self, setup: Setup, lane: int) -> None:
        self.setup, self.warp, self.lane = setup, setup.machine.warp, lane

    def parameters(self) -> list[int]:
        """The generic addresses of the call's results and arguments."""
        registers = self.setup.step_of(self.setup.machine.op).operands
        offsets = (self.setup.read(self.warp, register, self.lane) for register in registers)
        return [origin(LOCAL_REGION) + offset for offset in offsets]

    def bytes_from(self, address: int, least: int) -> np.ndarray:
        setup, region = self.setup, address >> GLOBAL_WINDOW_BITS
        offset, data = address - origin(region), setup.memory.find(address, least)
        if region == LOCAL_REGION and offset >= 0:
            data = setup.local_of(self.warp, self.lane)[offset:]
        elif region == SHARED_REGION and (found := setup.shared_variable(offset)):
            data = setup.shared_of(self.warp.block)[max(0, found[0].start + found[1]) :]
        if data is None or len(data) < least:
            raise self.bad_address("printf reads", address)
        return data

    def bad_address(self, what: str, address: int) -> Exception:
        report = Report(self.setup)
        report.add_lane(self.warp, self.lane, "calls", self.setup.step_of(self.setup.machine.op))
        return report.fault("bad address", f"{what} {self.setup.memory.describe(address)}")

    def malloc(self) -> None:
        memory, (result, size) = self.setup.memory, self.parameters()
        address, nbytes = 0, self.number(size)
        if memory.heap_used + nbytes <= HEAP_LIMIT:
            allocation = memory.allocate(nbytes, "a block from `malloc`")
            address, memory.heap[allocation.address] = allocation.address, allocation
            memory.heap_used += max(nbytes, _LEAST_BLOCK)
        struct.pack_into("Q", self.bytes_from(result, 8).data, 0, address)

    def free(self) -> None:
        memory, address = self.setup.memory, self.number(self.parameters()[0])
        if not address:
            return
        if address not in memory.heap:
            raise self.bad_address("`free` is given", address)
        # Its region has shadow memory, so it must not be used again before the launch ends.
        self.setup.freed.append(memory.heap.pop(address))
        memory.heap_used -= max(self.setup.freed[-1].nbytes, _LEAST_BLOCK)
        memory.empty(address >> GLOBAL_WINDOW_BITS)

    def number(self, address: int, code: str = "Q") -> int:
        return struct.unpack_from(code, self.bytes_from(address, struct.calcsize(code)).data)[0]

    def string(self, address: int) -> str:
        if not address:
            return "(null)"
        data = self.bytes_from(address, 1)
        length = 256 if 0 in data[:256] else _LONGEST_STRING
        return data[:length].tobytes().partition(b"\0")[0].decode(errors="replace")

    def format(self, template: str, cursor: int) -> tuple[str, int]:
        """C's `printf`, on arguments that are packed from `cursor` on. Also gives their number."""
        count = 0

        def take(code: str) -> int:
            nonlocal cursor, count
            size = struct.calcsize(code)
            cursor, count = cursor + -cursor % size + size, count + 1
            return self.number(cursor - size, code)

        def convert(match: re.Match[str]) -> str:
            flags, width, precision, length, letter = match.groups()
            if letter == "%":
                return "%"
            width = str(max(-9999, min(take("i"), 9999))) if width == "*" else width
            precision = str(max(0, min(take("i"), 9999))) if precision == "*" else precision
            field = f"%{flags}{width}"
            specification = field + ("" if precision is None else f".{precision}")
            if letter in "fFeEgG":
                return (specification + letter) % take("d")
            if letter in "aA":
                text = re.sub(r"\.?0*p", "p", float(take("d")).hex())
                return (field + "s") % (text.upper() if letter == "A" else text)
            if letter == "s":
                return (specification + "s") % self.string(take("Q"))
            if letter in "cp":
                return (field + "s") % (chr(take("I") % 256) if letter == "c" else hex(take("Q")))
            bits = {None: 32, "h": 16, "hh": 8}.get(length, 64)
            value = take("Q" if bits == 64 else "I") % 2**bits
            value -= (letter in "di" and value >> bits - 1) << bits
            return ((specification + letter) % value).replace("0o", "0")

        return _CONVERSION.sub(convert, template), count


def serve(setup: Setup, printer: Printer) -> None:
    machine = setup.machine
    service = setup.step_of(machine.op).service
    if service == "vprintf":
        for lane in lanes_of(machine.lanes if printer.room else 0):
            caller = _Caller(setup, lane)
            result, template, arguments = caller.parameters()
            text, count = caller.format(
                caller.string(caller.number(template)), caller.number(arguments)
            )
            struct.pack_into("i", caller.bytes_from(result, 4).data, 0, count)
            if printer.room:
                printer.write(text)
        return
    if service in ("malloc", "free"):
        for lane in lanes_of(machine.lanes):
            getattr(_Caller(setup, lane), service)()
        return
    report = Report(setup)
    report.add_culprit("stops the kernel")
    if service == "trap":
        raise report.fault("trap", "a thread ran `trap`")
    caller = _Caller(setup, report.lane)
    raise report.fault(
        "assertion", f"`{caller.string(caller.number(caller.parameters()[0]))}` failed"
    )
