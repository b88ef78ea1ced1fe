"""The two ways to run a program, `estimator` and `xla`, behind one interface."""
