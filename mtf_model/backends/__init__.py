"""The two backends that run a graph, `xla` and `estimator`, and what connects several hosts."""
