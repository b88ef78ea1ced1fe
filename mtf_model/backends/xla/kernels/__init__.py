"""Kernels in Numba for inference on one CPU, which XLA calls in place of its own.

XLA repacks a weight for every product, and its attention reads every cell of a KV cache. Those two
take most of a decoding step. `object_file.py` has `build.py` compile the kernels, `library.py`
loads them, and `calls.py` calls them from JAX. Only `build.py` imports the other files, and Numba.
"""
