"""Finds and reads gin files, ranks their bindings, and keeps each model's bindings apart."""
