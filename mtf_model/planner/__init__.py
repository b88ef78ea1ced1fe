"""Estimates a run's memory and time, and searches for a mesh, with no weights and no TPU."""
