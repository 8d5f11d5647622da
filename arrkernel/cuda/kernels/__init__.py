"""From sweeps to CUDA text, by one scheme.

A *group* of 1 to 1024 threads runs a block of statements, and its scalars are the same in all of
them. A sweep in that block is *spread* over the group: each thread takes a few *items* of a *chunk*
of points at a time. Or, if its points hold sweeps of their own, it is dealt out to smaller groups.
The grid is the outermost group. The versions of docs/kernels.md are parameters of this scheme.
"""
