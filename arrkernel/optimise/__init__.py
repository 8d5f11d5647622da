"""The optimiser: named pure functions from program to program."""

from arrkernel.optimise.pipeline import Optimised, optimise
