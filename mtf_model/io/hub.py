"""Fetches the few files that a model needs from the Hugging Face Hub."""

import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Sequence

from mtf_model.errors import UsageError
from mtf_model.io.messages import is_watched

T5_SMALL = "google-t5/t5-small"
_WORD = r"\w[\w.-]*"


class DownloadError(UsageError):
    """A model that the Hub does not have, or that cannot be reached."""


def could_be_a_name(text: str) -> bool:
    """Whether text has the form of a model's name, so that it is worth asking the Hub."""
    return re.fullmatch(f"{_WORD}(/{_WORD})?(@{_WORD}(/{_WORD})*)?", text) is not None


def download(name: str, patterns: Sequence[str], enough: Sequence[str] = ()) -> str:
    """Returns the local folder with the model's matching files, from the cache if it can.

    Args:
        name: The model's name on the Hub, and perhaps `@` and a branch, a tag or a commit.
        patterns: The files to fetch, of those that it has.
        enough: If the cache has all of these files, the Hub is not asked for a newer revision.
    """
    from huggingface_hub import try_to_load_from_cache  # Imported late, for a quick `--help`.

    repository, _, revision = name.partition("@")
    cached = [try_to_load_from_cache(repository, f, revision=revision or None) for f in enough]
    if cached and all(isinstance(path, str) for path in cached):
        return str(cached[0]).removesuffix(os.sep + enough[0])
    return _download(name, tuple(patterns))


# A model opens its vocabulary for every call, and should ask the Hub only once.
@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> str:
    import huggingface_hub.utils  # Slow to import, and needed only here.

    repository, _, revision = name.partition("@")
    options = {"revision": revision} if revision else {}
    try:
        # The client draws its progress bars even into a log.
        with contextlib.redirect_stderr(sys.stderr if is_watched() else io.StringIO()):
            return str(
                huggingface_hub.snapshot_download(
                    repository, allow_patterns=list(patterns), **options
                )
            )
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        said = " ".join((getattr(error, "server_message", None) or "").split()).rstrip(".")
        if isinstance(error, huggingface_hub.utils.GatedRepoError):
            raise DownloadError(
                f"{name!r} is a gated model. The Hub says: {said or 'access is restricted'}. Ask "
                "for access on the model's page, and run `hf auth login` or set HF_TOKEN."
            ) from None
        cause = said or (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise DownloadError(
            f"{name!r} is not a local folder, and it cannot be downloaded from the Hugging Face "
            f"Hub: {cause}. Check the name and the connection, or give a folder."
        ) from None
