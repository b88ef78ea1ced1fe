"""The commands. Each has a function that adds its flags and one that runs it: see `parser.py`.

Nothing here loads TensorFlow until a command's flags and files look right, so `--help` and most
mistakes are answered at once.
"""
