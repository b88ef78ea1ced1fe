"""Gin: finding and reading files, ranking bindings, and keeping each model's apart."""
