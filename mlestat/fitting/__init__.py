"""Takes a problem to its solution: one on the host, one under a JAX transformation, or many at once."""
