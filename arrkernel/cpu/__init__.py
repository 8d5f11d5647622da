"""The CPU back end: native threads and SIMD, through LLVM."""
