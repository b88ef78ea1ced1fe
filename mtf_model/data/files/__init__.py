"""Reads examples from data files."""
