"""Generating text: sampling parameters, logits processors, the engine, and `predict`'s files."""
