"""Tables and text for the terminal. Whatever comes from a job is shown as it is, and never obeyed."""

import argparse
import functools
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Output that goes to a file or a pipe is not wrapped.
_UNLIMITED = 10_000


class CommandError(Exception):
    """Ends a command with one line, and exit code 1."""


def ending_with_one_line(run: Callable[[argparse.Namespace], int]) -> Callable[[argparse.Namespace], int]:
    @functools.wraps(run)
    def guarded(options: argparse.Namespace) -> int:
        try:
            return run(options)
        except BrokenPipeError:
            # As with `| head`. Python would complain again as it flushes.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (CommandError, OSError) as error:
            print(f"fabric-pg {options.command}: {printable(error)}", file=sys.stderr)
            return 1

    return guarded


def printable(value: object) -> str:
    """Escape codes and the like are spelt out."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in str(value))


def text(value: object, style: str = "") -> Text:
    """It may have several lines."""
    return Text("\n".join(map(printable, str(value).split("\n"))), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], figures: Iterable[int] = ()) -> Table:
    """Without `headings` it has no first row. The columns of `figures` are aligned to the right."""
    rows, right = list(rows), set(figures)
    result = Table(box=None, pad_edge=False, show_header=bool(headings), header_style="bold")
    for index, heading in enumerate(headings or [""] * max(map(len, rows), default=0)):
        result.add_column(heading, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return result


def lines_of(renderable: RenderableType) -> list[str]:
    Console(file=(file := io.StringIO()), width=_UNLIMITED, color_system=None).print(renderable)
    return [line.rstrip() for line in file.getvalue().splitlines()]


def show(renderable: RenderableType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        print(*lines_of(renderable), sep="\n", flush=True)
