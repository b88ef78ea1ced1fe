"""The commands, one to a module, with `add_flags`, `run`, and a docstring for `--help`.

Nothing here loads TensorFlow until a command's flags and files look right, so `--help` and most
mistakes are answered at once.
"""
