"""Topologies, meshes, batch sizes and pipeline schedules, in plain Python."""
