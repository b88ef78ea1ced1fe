"""Generates text. `generation.py` is the entry, and `engine.py` has the decoding loop.

The nouns are vLLM's. A `RequestProcessor` makes a `Request` of a prompt and its `SamplingParams`.
The `Engine` hands each request to the `Scheduler`, which puts it in a `RunningBatch`. At each step
the batch's `ModelRunner` computes logits, the logits processors bar tokens, and the `Sampler` picks
among the rest. A model that the engine cannot drive is decoded by `in_graph.py`.
"""
