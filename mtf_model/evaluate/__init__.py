"""Evaluating and scoring a model's checkpoints on a task or a file, and the report of a run."""
