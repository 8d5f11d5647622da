"""LLVM IR text in, the addresses of native functions out.

`load` optimises the text, emits object code (or finds it in the disk cache) and links it into the
process. The text never holds an address: what it needs from outside it declares, and the linker
finds the name in a `Support`, else in the process (libc, libm, CPython). That is what lets object
code outlive the process that made it.
"""

import ctypes
import itertools
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import ClassVar

import llvmlite
from llvmlite import binding as llvm

from arrkernel.cache import cached
from arrkernel.cpu.machine import Machine, host


class Effort(Enum):
    """How much compile time to spend."""

    NONE = "none"
    """Inline and promote stack slots; fast instruction selection. For glue code."""
    LIGHT = "light"
    """Also peepholes, and the optimising code generator. For code that is already vectorised."""
    FULL = "full"
    """LLVM's -O2, without its vectorisers and unroller. For naive code."""


@dataclass(frozen=True)
class Support:
    """Text to add to a module, and the addresses of the symbols that this text declares."""

    text: str = ""
    symbols: Mapping[str, int] = field(default_factory=dict)


class Library:
    """Linked native code; `library[name]` is an address. The code is freed with this object."""

    def __init__(self, code: bytes, exports: Iterable[str], symbols: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in symbols.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with lock:
            linker = _Linker.current()
            self._tracker = builder.link(linker.jit, f"arrkernel{next(_library_numbers)}")
            linker.made += 1
            linker.alive += 1
        self._free = weakref.finalize(self, linker.unlink, self._tracker)
        # Daemon threads may still be running this code while the interpreter exits.
        self._free.atexit = False

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]

    def keep_forever(self) -> "Library":
        """Never free the code: other libraries, native threads or NumPy will call it."""
        self._free.detach()
        self._tracker.detach()
        return self


def load(
    text: str,
    exports: Iterable[str],
    support: Sequence[Support] = (),
    effort: Effort = Effort.LIGHT,
    machine: Machine | None = None,
) -> Library:
    """Compile and link `text`. A `machine` other than the host must be one that the host can run.

    Only `alwaysinline` functions are sure to be inlined. Bad text raises `RuntimeError`.
    """
    machine = machine or host()
    text = join(text, *(each.text for each in support))
    key = f"{llvmlite.__version__} {_PIPELINE_VERSION} {machine} {effort}\n{text}"
    code = cached("cpu", key, lambda: object_code(text, effort, machine))
    symbols = {name: address for each in support for name, address in each.symbols.items()}
    return Library(code, exports, symbols)


def object_code(text: str, effort: Effort = Effort.LIGHT, machine: Machine | None = None) -> bytes:
    with _optimised(text, effort, machine or host()) as (module, target):
        return target.emit_object(module)


def assembly(text: str, effort: Effort = Effort.LIGHT, machine: Machine | None = None) -> str:
    with _optimised(text, effort, machine or host()) as (module, target):
        return target.emit_assembly(module)


def join(*texts: str) -> str:
    """One module from parts. Equal parts, and declarations of one name, are kept once."""
    declared = set()

    def first_only(declaration: re.Match[str]) -> str:
        name = declaration[1] or declaration[2]
        if name in declared:
            return ""
        declared.add(name)
        return declaration[0]

    return _DECLARATION.sub(first_only, "\n".join(["", *dict.fromkeys(texts)]))


_DECLARATION = re.compile(r"\n(?:declare [^@\n]*(@[\w.]+)|(@[\w.]+) = external ).*")
_PIPELINE_VERSION = 1  # Raise it when the same text should give other code than is cached.
_LIBRARIES_A_LINKER = 64
_library_numbers = itertools.count()

# A child of `fork` must not inherit LLVM in the middle of another thread's call.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@contextmanager
def _optimised(
    text: str, effort: Effort, machine: Machine
) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = _target(machine, 0 if effort is Effort.NONE else 2)
        module.triple = machine.triple
        module.data_layout = str(target.target_data)
        module.verify()
        _run_passes(module, target, effort)
        yield module, target


def _run_passes(module: llvm.ModuleRef, target: llvm.TargetMachine, effort: Effort) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with options, llvm.create_pass_builder(target, options) as builder:
        if effort is Effort.FULL:
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.add_global_dead_code_eliminate_pass()
            passes.add_sroa_pass()
            if effort is Effort.LIGHT:
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        # `close` would leak the passes: llvmlite's base class hides the method that frees them.
        llvm.NewPassManager._dispose(passes)
        passes.detach()


@cache
def _target(machine: Machine, level: int) -> llvm.TargetMachine:
    if machine == host():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=level, reloc="pic", codemodel="small"
    )


class _Linker:
    """A linker keeps some kilobytes for every library that it has ever had. So it retires after a
    while, and is closed with the last of its libraries."""

    _newest: ClassVar["_Linker | None"] = None

    def __init__(self) -> None:
        # JITLink keeps a library's sections together, so code reaches its constants directly.
        self.jit = llvm.create_lljit_compiler(_target(host(), 2), use_jit_link=True)
        self.made = self.alive = 0
        # Closing it at exit would unmap code under arrays and threads that outlive this module.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.jit))

    @classmethod
    def current(cls) -> "_Linker":
        if cls._newest is None or cls._newest.made >= _LIBRARIES_A_LINKER:
            cls._newest = cls()
        return cls._newest

    def unlink(self, tracker: llvm.ResourceTracker) -> None:
        with lock:
            tracker.close()
            self.alive -= 1
            if not self.alive and self.made >= _LIBRARIES_A_LINKER:
                self.jit.close()
