"""Kernels in C for inference on one x86 CPU, which XLA calls in place of its own.

XLA repacks a weight for every product, and its attention reads every cell of a KV cache. Those two
take most of a decoding step. `library.py` compiles the kernels, and `calls.py` calls them from JAX.
"""
