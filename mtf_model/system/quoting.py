"""Quotes users' text in a message."""

_MOST_CHARACTERS = 100


def quoted(value: object) -> str:
    """Returns a value's repr, which has no line break or control character, cut to fit a line."""
    if isinstance(value, str):
        return repr(value[:_MOST_CHARACTERS]) + ("..." if len(value) > _MOST_CHARACTERS else "")
    shown = " ".join(repr(value).splitlines())
    return shown if len(shown) <= 3 * _MOST_CHARACTERS else f"{shown[: 3 * _MOST_CHARACTERS]}..."
