"""The settings of a server, and its fixed limits."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model import limits
from mtf_model.errors import UsageError, positive_number, whole_number
from mtf_model.limits import Limit
from mtf_model.tokenizers.language_codes import NO_LANGUAGES, LanguagePair

KEY_VARIABLE = "MTF_MODEL_API_KEY"
SEQUENCES = Limit(2**8, "sequences in a request")
SPLIT_SEQUENCES = Limit(2**12, "sequences in a request, counting those of each sentence")
TEXTS = Limit(2**11, "texts to embed or rank in a request")
BEAMS = Limit(2**4, "beams in a request")
# A client that sends or reads nothing for this long, in the middle of a request, is dropped.
STALL_SECONDS = 30.0
_PORTS = Limit(2**16 - 1, "for a port")
_BYTES = Limit(2**28, "bytes in a request")
_CACHED = Limit(2**40, "bytes in the prefix cache")
_QUEUE = Limit(2**20, "sequences in the queue")
_SECONDS = Limit(2**16, "seconds")


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """The keywords of `serve`. `defaults` has those of `generate`, for requests that omit them."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    served_model_name: str | None = None
    allowed_origins: Sequence[str] | None = None
    slots: int | None = None
    prefix_cache_bytes: int = 2**30
    max_queue: int = 1024
    max_request_bytes: int = 2**20
    drain_seconds: float = 30.0
    languages: LanguagePair = NO_LANGUAGES
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _PORTS.whole_number("port", self.port, minimum=0)
        _CACHED.whole_number("prefix_cache_bytes", self.prefix_cache_bytes, minimum=0)
        _QUEUE.whole_number("max_queue", self.max_queue)
        _BYTES.whole_number("max_request_bytes", self.max_request_bytes)
        _SECONDS.check("drain_seconds", positive_number("drain_seconds", self.drain_seconds))
        if self.slots is not None:
            limits.ROWS.check("slots", whole_number("slots", self.slots))
        origins = self.allowed_origins or ()
        if not isinstance(origins, list | tuple) or not all(map(_is_an_origin, origins)):
            raise UsageError(
                f"allowed_origins={origins!r} must be a list of origins, with no path, such as "
                "['https://example.com', 'http://localhost:3000'], or ['*'] for any."
            )
        for name in ("host", "api_key", "served_model_name"):
            if not isinstance(value := getattr(self, name), str if name == "host" else str | None):
                raise UsageError(f"{name} must be a text, and not a {type(value).__name__}.")
            if value == "":
                raise UsageError(f"{name} is empty. Give it a value, or leave it out.")


def _is_an_origin(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/\s*]+", value))
