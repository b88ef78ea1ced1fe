"""The model directory, and the formats that models are imported from."""
