"""What a training run would need, worked out from its graph with no weights and no TPU."""
