"""The `xla` runtime: each graph becomes one pure XLA program, which JAX partitions and runs."""
