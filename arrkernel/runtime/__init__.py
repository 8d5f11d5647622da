"""Compiling and running regions: the pipeline, its caches, the executors and their reports."""
