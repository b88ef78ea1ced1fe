"""Lets libraries read their absl flags in a program whose command line is not absl's.

On a TPU, Mesh TensorFlow's first look at a flag would parse `sys.argv` and fail on our own flags,
or on a notebook kernel's. The Cloud TPU client would fail because nothing has parsed it.
"""

from types import ModuleType
from typing import Any


class _Unparsed:
    """Gives each flag's present value, which is its default until a script parses the flags."""

    def __getattr__(self, name: str) -> Any:
        from absl import flags

        return flags.FLAGS[name].value if name in flags.FLAGS else getattr(flags.FLAGS, name)


def read_without_parsing(module: ModuleType) -> None:
    vars(module)["FLAGS"] = _Unparsed()
