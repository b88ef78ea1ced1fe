"""Hugging Face's model families, one to a file."""
