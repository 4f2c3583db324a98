"""Helpers for messages. They keep short what grows with the user's data or with the job."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence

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
    alike = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    start = "".join(column[0] for column in alike)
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


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def name_some(names: Sequence[str], most: int = 3) -> str:
    """Such as: 'a', 'b', 'c' and 5 more."""
    text = ", ".join(repr(clip(name)) for name in names[:most])
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text


def align_columns(rows: Iterable[Sequence[str]], figures_from: int = 99) -> list[str]:
    """The lines of a table. Columns from the index `figures_from` on are aligned to the right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def fit(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column >= figures_from else cell.ljust(widths[column])

    return ["  ".join(fit(*cell) for cell in enumerate(row)).rstrip() for row in rows]
