"""What DuckDB does not settle about a CSV file as people save it: empty rows, titles and whether it has a header."""

import csv
import io
import re
import statistics
from pathlib import Path

import numpy as np

from trainer.data import paths
from trainer.errors import BadInput

MIN_SPECTRUM = 8  # so many rising numbers in a first line are names, such as wavelengths
PLAIN_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")
# A name, and under it numbers such as 1,5. The sniffer would take that for a title above two columns.
ONE_COLUMN = re.compile(r'[^,;|\t\n]+(\n( *[+-]?[\d.]+,\d+ *|[^,;|\t\n"]*))*+')


def tidied_text(path: Path, encoding: str, keep_empty_rows: bool) -> str:
    text = paths.read_text(path, encoding)
    # Lines of nothing but separators are a spreadsheet's empty rows. They would mislead the sniffer.
    text = re.sub(r"\n(?!\Z) *(?=\s*\Z)" if keep_empty_rows else r"(?m)\n(?!\Z)[ \t,;|]*$", "", text)
    if not (above := re.match(r"([ \t,;|]*\n)*+(?![ \t,;|]*\Z)", text)):
        raise BadInput(f"{path} is empty. Name a file with data in it.")
    return text[above.end() :]


def refuse_uneven_rows(path: Path, text: str) -> None:
    """Finding no separator that fits every row, the sniffer takes each line for one cell."""
    separator = max(",;\t|", key=text.count)
    reader = csv.reader(io.StringIO(text), delimiter=separator)
    widths = {number: len(row) for number, row in enumerate(reader, 1) if any(row) or len(row) > 1}
    usual = statistics.mode(widths.values() or [1])
    if odd := [line for line, width in widths.items() if width != usual > 1]:
        raise BadInput(
            f"{path}: line {odd[-1]} has {widths[odd[-1]]} fields, where most have {usual}. Fix or remove it."
        )


def find_header(top: list[list[str]], has_names: bool | None) -> tuple[dict[int, str], int]:
    """The names by their columns' places, and how many rows lie above the data."""
    if has_names is False:
        return {place: f"column{place + 1}" for place in range(len(top[0]))}, 0
    # A title that a spreadsheet padded with separators fills one cell of its row.
    first = next((number for number, row in enumerate(top[:20]) if sum(map(bool, row)) > 1), 0)
    return {place: cell for place, cell in enumerate(top[first]) if cell}, first + 1


def is_data(first: list[str], rows: list[list[str]]) -> bool:
    """Whether a first line is mostly numbers, other than a count or a spectrum, and values that occur below it."""
    numbers = [float(cell.replace(",", ".")) for cell in first if PLAIN_NUMBER.fullmatch(cell)]
    steps = np.diff(numbers)
    is_count = all(steps == 1) and all(number.is_integer() for number in numbers)
    are_names = is_count or (len(numbers) >= MIN_SPECTRUM and (all(steps > 0) or all(steps < 0)))
    recurring = sum(cell in below for cell, *below in zip(first, *rows, strict=True) if any(map(str.isalpha, cell)))
    return 2 * (recurring + (0 if are_names and not recurring else len(numbers))) >= sum(map(bool, first)) > 0
