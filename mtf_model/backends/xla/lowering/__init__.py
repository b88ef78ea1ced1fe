"""Lowers a Mesh TensorFlow graph straight to JAX.

1. `translation` turns each operation into nodes, by the table in `rules`.
2. `ordering` arranges the nodes so that the work of each block of layers lies together.
3. `repeats` finds the runs of equal blocks.
4. `tracing` runs the nodes on JAX's arrays, and each repeated block only once.

`programs` does all four for a train step, an inference program or a piece of a pipeline.
"""
