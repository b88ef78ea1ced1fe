"""The train, decode and score graphs: the only definition of a model, shared by both runtimes."""
