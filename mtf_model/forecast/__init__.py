"""Estimates a training run's memory, FLOPs and communication, with no weights and no TPU."""
