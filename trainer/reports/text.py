"""Printing. Names and values from users are text, never markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer.aliases import Record

# A log file has no width, and a wrapped table is hard to search.
LOG_WIDTH = 400


def console() -> Console:
    plain: Record = {"markup": False, "highlight": False, "emoji": False}
    terminal = Console(**plain)
    return terminal if terminal.is_terminal or terminal.is_jupyter else Console(**plain, width=LOG_WIDTH)


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def table(title: str | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(
        title=title and Text(title, style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
    )
    made.min_width = len(title or "")
    for column in columns:
        made.add_column(Text(column), overflow="fold")
    for row in rows:
        made.add_row(*(Text(number(cell)) for cell in row))
    return made


def escaped(value: object) -> str:
    """For TensorBoard's Text tab, which reads Markdown and HTML."""
    return "".join(char if char.isalnum() or char in " .," else f"&#{ord(char)};" for char in number(value))


def markdown(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    header, *body = (f"| {' | '.join(map(escaped, cells))} |" for cells in (columns, *rows))
    return "\n".join([header, "|---" * len(columns) + "|", *body])
