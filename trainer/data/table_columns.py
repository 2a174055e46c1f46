"""What a table's cells mean: numbers, dates or text."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from trainer.data.table_files import MAX_NUMBERED_CLASSES, TableFile
from trainer.data.table_reading import Reading
from trainer.errors import BadInput

# How a number is written, by decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?"
NUMBERS = {
    "point": re.compile(NUMBER.format(mark=".", group=",")),
    "comma": re.compile(NUMBER.format(mark=",", group=".")),
}
TO_FLOAT = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
AMOUNT = re.compile(r"[-+(]?[$\u20ac\u00a3]? ?-?[\d., ']*\d\.?(e[+-]?\d+)? ?[%$\u20ac\u00a3]?[-)]?")
TIDY_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019", "-   ")
# A column with this share of numbers or dates is one of those with mistakes in it, and not one of categories.
MOSTLY = 0.8
DATE = re.compile(r"(\d{1,4}|[a-z]{3,9})([-/. ])(\d{1,2}|[a-z]{3,9})(\2|, )\d{1,4}([ t]\d.*)?|\d{4}-\d\d", re.I)
DAYS = [
    f"%{order[0]}{sign}%{order[1]}{last}%{year}"
    for order in ("dm", "md", "db", "dB", "bd", "Bd")
    for sign, last in ("//", "..", "--", "  ", (" ", ", "))
    for year in "Yy"
]
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass
class Text:
    """A column of text: `values[codes]`, with -1 for a missing value."""

    codes: np.ndarray
    values: list[str]

    def by_row(self, of_each_value: Iterable, if_missing: object) -> np.ndarray:
        return np.array([*of_each_value, if_missing])[self.codes]

    def strings(self) -> np.ndarray:
        """A missing cell is an empty text."""
        return np.array([*self.values, ""], object)[self.codes]

    def without(self, missing: set[str]) -> Text:
        kept = [value.lower() not in missing for value in self.values]
        if all(kept):
            return self
        return Text(self.by_row(np.where(kept, np.cumsum(kept) - 1, -1), -1), [*itertools.compress(self.values, kept)])


class Table(TableFile):
    """Reads each column as numbers, dates or text. A missing number or date is NaN."""

    def __init__(self, path: Path, reading: Reading, keep_empty_rows: bool = False) -> None:
        super().__init__(path, reading, keep_empty_rows)
        self.marks, self._texts = dict[str, str](), dict[str, list[Text]]()
        words = reading.missing_words()
        self._stand_ins = [float(word) for word in words if re.fullmatch(r"-?\d+(\.\d+)?", word)]

    def text(self, name: str, among_numbers: bool = False) -> Text:
        """More words stand for a missing value among numbers and dates."""
        if name not in self._texts:
            distinct = defaultdict[str, int](itertools.count().__next__)
            codes = np.fromiter(map(distinct.__getitem__, self.cells(name)), np.int32, self.rows)
            every = Text(codes, [unicodedata.normalize("NFC", value.strip()) for value in distinct])
            self._texts[name] = [every.without(self.reading.missing_words(among)) for among in (False, True)]
        return self._texts[name][among_numbers]

    def numbers(self, name: str, required: bool = False) -> np.ndarray | None:
        """None if the column holds something else."""
        if not (by_mark := self._by_mark(name, required)):
            return None
        mark_matters = by_mark.get("point") is not by_mark.get("comma")
        mark = self.decimal(name) or (self._likely_mark(name) if mark_matters and len(by_mark) > 1 else min(by_mark))
        if mark not in by_mark:
            self._refuse(name, "numbers", self._misfits(name, mark))
        if not self.plain_numbers(name) and np.isinf(by_mark[mark]).any():  # such as 1e999
            self._refuse(name, "numbers", np.isinf(by_mark[mark]))
        if mark_matters:
            self.marks[name] = mark
        numbers = by_mark[mark]
        return np.where(np.isin(numbers, self._stand_ins), np.nan, numbers) if self._stand_ins else numbers

    def _by_mark(self, name: str, required: bool = False) -> dict[str, np.ndarray]:
        """The column's numbers under each decimal mark that fits it: one array for both, if they agree."""
        if plain := self.plain_numbers(name):
            return {mark: plain[0] for mark in NUMBERS if plain[1] in (mark, "none")}
        if not (required or self._may_be_numbers(name)):
            return {}
        text, misfits = self.text(name, among_numbers=True), {mark: self._misfits(name, mark) for mark in NUMBERS}
        if not (marks := [mark for mark in NUMBERS if not misfits[mark].any()]):
            nearest = min(misfits, key=lambda mark: len(set(text.codes[misfits[mark]])))
            self._refuse(name, "numbers", misfits[self.decimal(name) or nearest])
        written = _tidied(text)
        read = {mark: text.by_row((float(one.translate(TO_FLOAT[mark])) for one in written), np.nan) for mark in marks}
        first, last = read[marks[0]], read[marks[-1]]
        return dict.fromkeys(marks, first) if np.array_equal(first, last, equal_nan=True) else read

    def _misfits(self, name: str, mark: str) -> np.ndarray:
        """Whether each row fails to be a number with this decimal mark."""
        text = self.text(name, among_numbers=True)
        return text.by_row((not NUMBERS[mark].fullmatch(value) for value in _tidied(text)), False)

    def _likely_mark(self, name: str) -> str:
        """Values such as 1.234 read either way. Then the mark is as in training, or else as in the other columns."""
        shown, trained = self._marks_shown, set(self.reading.marks.values())
        # A file that shows a mark which training never saw was written in another way.
        for marks in (shown - trained if len(shown) == 1 else (), {self.reading.marks.get(name)}, shown or trained):
            if len(marks) == 1 and (mark := next(iter(marks))):
                return mark
        marked = next(value for value in self.text(name, among_numbers=True).values if re.search("[.,]", value))
        raise BadInput(
            f"{self.path}: {marked!r} in column {name} could have decimals or thousands. "
            "Set data.decimal=point or data.decimal=comma."
        )

    @functools.cached_property
    def _marks_shown(self) -> set[str]:
        shown = set[str]()
        for name in self.names:
            with contextlib.suppress(BadInput):  # it is refused in its turn, unless it is ignored
                if len(by_mark := self._by_mark(name)) == 1:
                    shown.update(by_mark)
        return shown

    def _may_be_numbers(self, name: str) -> bool:
        if not (text := self.text(name, among_numbers=True)).values:
            return not self.text(name).values
        is_amount = [bool(AMOUNT.fullmatch(value)) for value in _tidied(text)]
        # Many numbers beside a few words are amounts, however often the words stand in for one.
        has_stand_ins = sum(is_amount) > max(MAX_NUMBERED_CLASSES, 10 * is_amount.count(False))
        mostly = any(is_amount) and text.by_row(is_amount, False).sum() / (text.codes >= 0).sum() >= MOSTLY
        return (has_stand_ins or mostly) and not self._may_be_dates(name)

    def _may_be_dates(self, name: str) -> bool:
        some = self.text(name, among_numbers=True).values[:50]
        return sum(map(bool, map(DATE.fullmatch, some))) > len(some) / 2

    def dates(self, name: str, known: str | None = None) -> tuple[np.ndarray, str] | None:
        """Seconds since 1970, and the format of the days; `known` is training's. None if these are no dates."""
        if not (known or self._may_be_dates(name)):
            return None
        text, first = self.text(name, among_numbers=True), self.reading.day_first

        def seconds(day: str, values: list[str]) -> np.ndarray:
            iso = r"TRY_CAST(regexp_replace(cell, '^(\d{4}-\d\d)$', '\1-01') AS TIMESTAMP)"
            read = iso if day == "iso" else f"try_strptime(cell, {[day + time for time in TIMES]})"
            checked = f"CASE WHEN year({read}) BETWEEN 1000 AND 9999 THEN epoch({read}) ELSE 'nan' END"
            return self.arrays(f"SELECT {checked} FROM days", days={"cell": np.array([*values, ""], object)})[0]

        some = text.values[:50]
        days = [day for day in DAYS if any(day[2] in value for value in some)]
        days = [day for day in days if "%m" not in day or first in (None, day.startswith("%d"))]
        days = ["iso", *(day for day in days if np.isfinite(seconds(day, some)).any())]
        read, present = {day: seconds(day, text.values)[text.codes] for day in days}, text.codes >= 0
        best = max(read, key=lambda day: (np.isfinite(read[day]).sum(), day == known))
        if (wrong := present & np.isnan(read[best])).any():
            if not known and wrong.sum() > (1 - MOSTLY) * present.sum():
                return None
            self._refuse(name, "dates", wrong)
        for other in (read[day] for day in read if best != known and np.isfinite(read[day][present]).all()):
            if (differ := present & (other != read[best])).any():
                raise BadInput(
                    f"{self.path}: {text.strings()[differ.argmax()]!r} in column {name} could have the day "
                    "or the month first. Set data.day_first=true or data.day_first=false."
                )
        return read[best], best

    def _refuse(self, name: str, kind: str, wrong: np.ndarray) -> NoReturn:
        row, cells = wrong.argmax(), self.text(name, among_numbers=True).strings()
        raise BadInput(
            f"{self.path}: column {name} holds {kind}, but data row {row + 1} has {cells[row]!r}. "
            "Correct it, or list it in data.missing, or list the column in data.categorical or data.ignore."
        )


def _tidied(text: Text) -> list[str]:
    return [value.lower() if value.isascii() else value.lower().translate(TIDY_SIGNS) for value in text.values]
