"""Reads the templates that a directory's model was trained with."""

from mtf_model.checkpoint.history import read_history
from mtf_model.data.files.saved_templates import Saved
from mtf_model.system import storage


def read_templates(directory: storage.PathLike) -> Saved:
    return read_history(directory).templates
