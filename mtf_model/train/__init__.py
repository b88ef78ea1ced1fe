"""Training. `launch.py` turns a call into a `Run`, and `trainer.py` has the loop that trains it."""
