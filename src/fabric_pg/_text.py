"""Keeps texts short that grow with the user's data or with the job."""

import hashlib
import os
from collections.abc import Sequence

# Of one call, value or list in a message.
_LONGEST_QUOTE = 500


def clip(text: str, longest: int = _LONGEST_QUOTE) -> str:
    """Leaves out the middle."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"


def clip_alike(texts: Sequence[str]) -> list[str]:
    """For texts that are shown side by side. It keeps the place where they begin to differ."""
    if max(map(len, texts)) <= _LONGEST_QUOTE:
        return list(texts)
    start = os.path.commonprefix(list(texts))  # noqa: RUF071
    return [clip(start, _LONGEST_QUOTE // 4) + clip(text[len(start) :]) for text in texts]


def fingerprint(text: str, longest: int = _LONGEST_QUOTE) -> str:
    """Like `clip`, but texts that differ still do."""
    if len(text) <= longest:
        return text
    return f"{clip(text, longest)} (digest {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]})"


def text_of(error: BaseException) -> str:
    """The `__str__` of a user's exception may raise."""
    try:
        return str(error)
    except Exception:
        return "<it cannot be printed>"
