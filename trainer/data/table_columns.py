"""What a table's cells mean: numbers, dates or text."""

import functools
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from trainer.data.table_files import TableFile
from trainer.data.table_reading import Reading
from trainer.errors import BadInput

MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
# Among categories, these may well be meant.
MISSING_NUMBER = ("none", "-", "--", ".", "unknown", "missing", "n.a.", "not available")
# How a number is written, by decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?"
NUMBERS = {"point": NUMBER.format(mark=".", group=","), "comma": NUMBER.format(mark=",", group=".")}
AMOUNT = re.compile(r"[-+(]?[$\u20ac\u00a3]? ?-?[\d., ']*\d\.?(e[+-]?\d+)? ?[%$\u20ac\u00a3]?[-)]?")
TIDY_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019", "-   ")
# A column with this share of numbers or dates is one of those with mistakes in it, and not one of categories.
MOSTLY = 0.8
MAX_NUMBERED_CLASSES = 20  # more distinct numbers than this are amounts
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


class Table(TableFile):
    """Reads each column as numbers, dates or text. A missing number or date is NaN."""

    def __init__(self, path: Path, reading: Reading, keep_empty_rows: bool = False) -> None:
        super().__init__(path, reading.encoding, reading.header, keep_empty_rows)
        self.reading, self.marks = reading, dict[str, str]()
        given = reading.missing if isinstance(reading.missing, list) else [reading.missing]
        self._missing = MISSING if reading.missing is None else tuple(str(word).lower() for word in given)
        self._missing_number = self._missing + (MISSING_NUMBER if reading.missing is None else ())
        self._distinct: dict[str, Text] = {}

    def _count(self, name: str) -> Text:
        cells = self.cells(name)
        places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
        codes = np.fromiter(map(places.__getitem__, cells), int, len(cells))
        return Text(codes, [unicodedata.normalize("NFC", value.strip()) for value in places])

    def text(self, name: str, missing: tuple[str, ...] | None = None) -> Text:
        if name not in self._distinct:
            self._distinct[name] = self._count(name)
        every, absent = self._distinct[name], {"", *(missing or self._missing)}
        present = np.array([value.lower() not in absent for value in every.values])
        codes = np.where(present, present.cumsum() - 1, -1)[every.codes]
        return Text(codes, [value for value, kept in zip(every.values, present, strict=True) if kept])

    @functools.cached_property
    def _plain(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell as a number, taking a point or comma for the decimal mark; infinity if it is none.

        And bits for each column's marks: 1 and 2 for a point and a comma, and 4 if one cannot group thousands.
        """
        cast = "coalesce(TRY_CAST(cell AS DOUBLE), TRY_CAST(replace(cell, ',', '.') AS DOUBLE))"
        number = f"CASE WHEN cell < 'A' AND NOT contains(cell, '_') THEN {cast} END"
        other = "CASE WHEN cell IS NULL OR list_contains($1, lower(cell)) THEN 'nan' ELSE 'inf' END::DOUBLE"
        clear = r"regexp_matches(cell, '[.,](\d{1,2}|\d{4,})(\D|$)|(^[+-]?0?|\d{4})[.,]\d|\d[eE]')"
        marks = f"contains(cell, '.')::INT + 2 * contains(cell, ',')::INT + if(row < 1000 AND {clear}, 4, 0)"
        numbers = self.arrays(f"SELECT coalesce({number}, {other}) FROM {self.every_cell}", [*self._missing_number, ""])
        bits = self.arrays(f"SELECT coalesce(bit_or({marks}), 0) FROM {self.every_cell} GROUP BY place ORDER BY place")
        return numbers[0].reshape(self.rows, -1), bits[0]

    def numbers(self, name: str, required: bool = False) -> np.ndarray | None:
        """None if the column holds something else."""
        values, marks = self._numbers(name, required)
        if values is None:
            return None
        mark = self.reading.decimal or (marks[0] if len(marks) == 1 else self._settled(name, values))
        if mark not in marks:
            self._refuse(name, "numbers", NUMBERS[mark])
        if len(marks) == 1 or values["point"] is not values["comma"]:
            self.marks[name] = mark
        stand_ins = [float(word) for word in self._missing if re.fullmatch(r"-?\d+(\.\d+)?", word)]
        return np.where(np.isin(values[mark], stand_ins), np.nan, values[mark])

    def _numbers(self, name: str, required: bool) -> tuple[dict[str, np.ndarray] | None, list[str]]:
        """The column under each decimal mark that fits it, and those marks."""
        plain, bits = (part[..., self.place(name)].copy() for part in self._plain)
        marks = {0: list(NUMBERS), 5: ["point"], 6: ["comma"]}.get(int(bits) | 4 * (self.is_parquet and bits == 1))
        if marks and np.isfinite(plain).any() and not np.isinf(plain).any():
            return dict.fromkeys(marks, plain), marks
        text = self.text(name, self._missing_number)
        written = [value.lower().translate(TIDY_SIGNS) for value in text.values]
        is_amount = np.array([bool(AMOUNT.fullmatch(value)) for value in written], bool)
        # Many numbers beside a few words are amounts, however often the words stand in for one.
        has_stand_ins = is_amount.sum() > max(MAX_NUMBERED_CLASSES, 10 * (~is_amount).sum())
        are_numbers = has_stand_ins or _mostly(is_amount, text) if written else not self.text(name).values
        if not (required or (are_numbers and not self._may_be_dates(name))):
            return None, []
        fits = {mark: [bool(re.fullmatch(NUMBERS[mark], value)) for value in written] for mark in NUMBERS}
        if not (marks := [mark for mark in NUMBERS if all(fits[mark])]):
            self._refuse(name, "numbers", NUMBERS[self.reading.decimal or max(fits, key=lambda one: sum(fits[one]))])
        signs = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
        read = {mark: np.array([*(float(one.translate(signs[mark])) for one in written), np.nan]) for mark in marks}
        if len(marks) == 2 and np.array_equal(read["point"], read["comma"], equal_nan=True):
            return dict.fromkeys(marks, read["point"][text.codes]), marks
        return {mark: values[text.codes] for mark, values in read.items()}, marks

    def _settled(self, name: str, values: dict[str, np.ndarray]) -> str:
        """Values such as 1.234 read either way. Then the mark is as in training, or else as in the other columns."""
        if values["point"] is values["comma"]:
            return "point"
        shown, trained = self._marks_shown, set(self.reading.marks.values())
        # A file that shows a mark which training never saw was written in another way.
        for marks in (shown - trained if len(shown) == 1 else (), {self.reading.marks.get(name)}, shown or trained):
            if len(marks) == 1 and (mark := next(iter(marks))):
                return mark
        marked = next(value for value in self.text(name, self._missing_number).values if re.search("[.,]", value))
        raise BadInput(
            f"{self.path}: {marked!r} in column {name} could have decimals or thousands. "
            "Set data.decimal=point or data.decimal=comma."
        )

    @functools.cached_property
    def _marks_shown(self) -> set[str]:
        shown = set()
        for name in self.names:
            try:
                marks = self._numbers(name, False)[1]
            except BadInput:  # it is refused in its turn, unless it is ignored
                continue
            shown |= set(marks) if len(marks) == 1 else set()
        return shown

    def _may_be_dates(self, name: str) -> bool:
        text = self.text(name, self._missing_number)
        return bool(text.values) and sum(map(bool, map(DATE.fullmatch, text.values[:50]))) > len(text.values[:50]) / 2

    def dates(self, name: str, known: str | None = None) -> tuple[np.ndarray, str] | None:
        """Seconds since 1970, and the format of the days; `known` is training's. None if these are no dates."""
        if not (known or self._may_be_dates(name)):
            return None
        text, first = self.text(name, self._missing_number), self.reading.day_first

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
            self._refuse(name, "dates", row=int(wrong.argmax()))
        for other in (read[day] for day in read if best != known and np.isfinite(read[day][present]).all()):
            if (differ := present & (other != read[best])).any():
                raise BadInput(
                    f"{self.path}: {text.values[text.codes[differ.argmax()]]!r} in column {name} could have the day "
                    "or the month first. Set data.day_first=true or data.day_first=false."
                )
        return read[best], best

    def _refuse(self, name: str, kind: str, pattern: str = "", row: int = 0) -> NoReturn:
        """Names `row`, or else the first that does not fit `pattern`."""
        text = self.text(name, self._missing_number)
        if pattern:
            wrong = [not re.fullmatch(pattern, value.lower().translate(TIDY_SIGNS)) for value in text.values]
            row = int(np.array([*wrong, False])[text.codes].argmax())
        raise BadInput(
            f"{self.path}: column {name} holds {kind}, but data row {row + 1} has {text.values[text.codes[row]]!r}. "
            "Correct it, or list it in data.missing, or list the column in data.categorical or data.ignore."
        )


def _mostly(holds: np.ndarray, text: Text) -> bool:
    """Whether what `holds` of each distinct value does so in most rows."""
    return bool(holds[text.codes[text.codes >= 0]].mean() >= MOSTLY)
