"""arrkernel runs every program of this suite as it stands."""
