"""The graphs that train, decode and score: the only definition of a model, for both backends."""
