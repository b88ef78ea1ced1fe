"""Reads examples from data files, and from data in memory."""
