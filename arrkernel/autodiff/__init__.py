"""Differentiation, from IR to IR, before the optimiser runs.

`transforms` has the two modes, on blocks, and `calls` applies them to the user's functions.
"""
