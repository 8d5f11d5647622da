"""The CPU back end: native threads and SIMD, through LLVM."""

from arrkernel.cpu.executable import compile_program
