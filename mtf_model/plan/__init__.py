"""What a run will use: devices, mesh, batch size and precision, in plain Python."""
