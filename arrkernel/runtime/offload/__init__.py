"""Running a whole program with a CUDA device: the host's half of the cuda and sim targets.

`partition` cuts the program into kernels, calls of CPU code, and what the host does between them.
`script` prints that as one Python function, and `buffers` keeps each array's two copies coherent
while it runs.
"""

from arrkernel.runtime.offload.executable import DeviceExecutable, compile_for_device
from arrkernel.runtime.offload.planning import Preview, preview
