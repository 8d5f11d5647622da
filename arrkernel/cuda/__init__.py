"""The CUDA back end: kernel generation, NVRTC, and the PyCUDA device."""
