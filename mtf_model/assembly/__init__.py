"""Brings settings, plan, vocabulary, network and weights together for one call of a method."""
