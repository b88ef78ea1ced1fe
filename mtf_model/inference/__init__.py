"""Generating, scoring and evaluating with saved weights, on either runtime."""
