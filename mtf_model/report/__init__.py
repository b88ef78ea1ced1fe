"""Shows how a run went: its curves, its evaluations and its mistakes. No model is loaded."""
