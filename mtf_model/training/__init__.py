"""The training loop's concerns: where a run starts, and what it logs, validates and saves."""
