"""Training: where a run starts, its loop, and what it logs, validates and saves."""
