"""Hugging Face's model families, one to a file. docs/guides/extend.md shows how to add one.

A family is a subclass of `Architecture` that is decorated with `register`. Every module in this
folder is imported here, so a new file needs no other change.
"""

import importlib
import pkgutil

from mtf_model.architectures.protocol import (
    Architecture,
    Correspondence,
    ExportedModel,
    NotThisFamilyError,
    register,
)

__all__ = ["Architecture", "Correspondence", "ExportedModel", "NotThisFamilyError", "register"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
