"""Gin's global bindings, which a script makes with `gin.parse_config` or `bind_parameter`."""

from mtf_model.compat import gin_internals
from mtf_model.config.bindings import Bindings


class Ambient:
    """Gin's global bindings as they stood when a model was made.

    Scripts also bind between the constructor and `train`, so the newest model goes on following
    them. An older one does not: what is bound then is taken to be meant for its successor.
    """

    _newest: object = None

    def __init__(self, follows_gin: bool = True) -> None:
        """A model that we open for our own use, such as a draft, is nobody's successor."""
        self._token = object()
        if follows_gin:
            Ambient._newest = self._token
        self._seen = Bindings(*gin_internals.global_bindings())

    def bindings(self) -> Bindings:
        if self._token is Ambient._newest:
            values, imports = gin_internals.global_bindings()
            self._seen = Bindings({**self._seen.values, **values}, self._seen.imports | imports)
        return self._seen
