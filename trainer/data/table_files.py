"""Reading a CSV or Parquet file into columns of numbers or of text."""

import csv
import glob
import io
import re
import statistics
import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from trainer.data import paths
from trainer.errors import BadInput, suggest

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
# How a number is written, by decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?"
NUMBERS = {"point": NUMBER.format(mark=".", group=","), "comma": NUMBER.format(mark=",", group=".")}
# A column with at least this share of numbers is one of numbers with mistakes in it, and not one of categories.
MOSTLY = 0.8


def key(name: object) -> str:
    """Columns match whatever their letter case, spacing or way of saving accents."""
    return " ".join(unicodedata.normalize("NFC", str(name)).lower().split())


@dataclass
class Text:
    """A column of categories: `values[codes]`, with -1 for a missing value."""

    codes: np.ndarray
    values: list[str]


class TableFile:
    """A CSV or Parquet file, read through DuckDB a column at a time."""

    def __init__(self, path: Path, encoding: str, decimal: str | None) -> None:
        self.path, self._decimal = path, decimal
        # Extensions would be downloaded on demand, and a path must never reach the network.
        self._db = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
        self._db.execute("SET enable_progress_bar = false")
        try:
            self.names = (
                self._load_parquet() if path.suffix.lower() in (".parquet", ".pq") else self._load_csv(encoding)
            )
        except duckdb.Error as error:
            raise BadInput(f"{path} cannot be read as a table: {_first_lines(error)} Fix that in the file.") from None
        self.rows = self._one("SELECT count(*) FROM cells")[0]
        if not self.rows:
            raise BadInput(f"{path} has a header but no rows.")
        keys = [key(name) for name in self.names]
        if repeated := [name for name in self.names if keys.count(key(name)) > 1]:
            raise BadInput(f"{path} has two columns named {repeated[0]}. Rename one.")

    def _one(self, query: str, *parameters: object) -> tuple:
        return self._db.execute(query, parameters).fetchall()[0]

    def _load_parquet(self) -> list[str]:
        source = self._db.read_parquet(glob.escape(str(self.path.resolve())))
        self._db.register("source", source)
        self._store("source", list(range(len(source.columns))))
        self._decimal = self._decimal or "point"
        return list(source.columns)

    def _load_csv(self, encoding: str) -> list[str]:
        text = paths.read_text(self.path, encoding)
        if "\0" in text:
            raise BadInput(f"{self.path} is not {encoding} text. Save it as CSV, or set data.encoding, such as utf-16.")
        with tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, "table.csv")
            # Lines of nothing but separators are a spreadsheet's empty rows. They would mislead the sniffer.
            plain.write_text(re.sub(r"\n[ \t,;|]*(?=\n|\Z)", "", "\n" + text.rstrip("\x1a"))[1:], encoding="utf-8")
            self._db.execute(
                "CREATE TABLE raw AS FROM read_csv(?, all_varchar = true, header = false, quote = '\"', comment = '')",
                [str(plain)],
            )
        top = self._db.execute("FROM raw LIMIT 20").fetchall()
        if not top:
            raise BadInput(f"{self.path} is empty. Name a file with data in it.")
        if len(top[0]) == 1:
            self._refuse_uneven_rows(text)
        # A title that a spreadsheet padded with separators fills one cell of its row.
        filled = [sum(bool(cell and cell.strip()) for cell in row) for row in top]
        header = next((number for number, count in enumerate(filled) if count > 1), 0)
        named = {index: cell.strip() for index, cell in enumerate(top[header]) if cell and cell.strip()}
        self._store(f"(FROM raw WHERE rowid > {header})", list(named))
        self._db.execute("DROP TABLE raw")
        if len(named) > 1 and (
            again := self._row_where(" AND ".join(f"c{i} = ?" for i in (0, 1)), *list(named.values())[:2])
        ):
            raise BadInput(f"{self.path} repeats its header in data row {again}. Remove that row.")
        return list(named.values())

    def _refuse_uneven_rows(self, text: str) -> None:
        """Finding no separator that fits every row, the sniffer takes each line for one cell."""
        separator = max(",;\t|", key=text.count)
        reader = csv.reader(io.StringIO(text), delimiter=separator)
        widths = {number: len(row) for number, row in enumerate(reader, 1) if any(row)}
        usual = statistics.mode(widths.values())
        if odd := [line for line, width in widths.items() if width != usual > 1]:
            raise BadInput(
                f"{self.path}: line {odd[-1]} has {widths[odd[-1]]} fields, where most have {usual}. Fix or remove it."
            )

    def _store(self, source: str, positions: list[int]) -> None:
        """Columns go by number from here on, so that no name from the file becomes part of a query."""
        cells = [f"CAST(#{position + 1} AS VARCHAR)" for position in positions]
        picked = [f"{_tidied(cell)} AS c{n}" for n, cell in enumerate(cells)]
        self._db.execute(f"CREATE TABLE cells AS SELECT {', '.join(picked)} FROM {source}")

    def _row_where(self, condition: str, *parameters: object) -> int | None:
        return self._one(f"SELECT min(rowid) + 1 FROM cells WHERE {condition}", *parameters)[0]

    def find(self, name: object) -> str:
        for own in self.names:
            if key(own) == key(name):
                return own
        raise BadInput(f"{self.path} has no column {name}. {suggest(str(name), self.names)}")

    def numbers(self, name: str, required: bool = False) -> np.ndarray | None:
        """The column as numbers, with NaN where one is missing, or None if it holds categories."""
        column = f"c{self.names.index(name)}"
        plain = f"NOT regexp_matches({column}, '^[+-]?[1-9]\\d{{0,2}}\\.\\d{{3}}$') AND contains({column}, '.')"
        castable = f"isfinite(TRY_CAST({column} AS DOUBLE)) AND NOT contains({column}, '_')"
        # Most columns are plain numbers, with a value whose point cannot be one that groups thousands.
        present, simple, clear = self._one(
            f"SELECT count({column}), count_if({castable}), "
            f"count_if(contains({column}, '.')) = 0 OR bool_or({plain}) FROM cells"
        )
        if not present or (simple == present and clear and self._decimal != "comma"):
            return self._fetch(column)
        return self._numbers_as_written(name, column, present, required)

    def _numbers_as_written(self, name: str, column: str, present: int, required: bool) -> np.ndarray | None:
        tidy = f"regexp_replace(replace(lower({column}), '\u2212', '-'), '[\u00a0\u202f\u2019]', ' ', 'g')"
        fits = {mark: f"regexp_full_match({tidy}, $${pattern}$$)" for mark, pattern in NUMBERS.items()}
        decorated = f"regexp_full_match({tidy}, $$[-(]?[$\u20ac\u00a3]? ?-?[\\d., ']*\\d ?[%$\u20ac\u00a3]?[-)]?$$)"
        *counts, numeric = self._one(
            f"SELECT {', '.join(f'count_if({test})' for test in fits.values())}, "
            f"count_if({' OR '.join([*fits.values(), decorated])}) FROM cells"
        )
        if not required and numeric < MOSTLY * present:
            return None
        possible = [mark for mark, count in zip(NUMBERS, counts, strict=True) if count == present]
        mark = self._decimal or (possible[0] if len(possible) == 1 else None)
        if mark is None and possible:
            mark = self._mark_of_file(name, column)
        mark = mark or max(zip(counts, NUMBERS, strict=True))[1]
        if mark not in possible:
            row = self._row_where(f"NOT {fits[mark]}")
            value = self._one(f"SELECT {column} FROM cells WHERE rowid = {row} - 1")[0]
            raise BadInput(
                f"{self.path}: column {name} holds numbers, but data row {row} has {value!r}. "
                f"Make that a plain number, or list the column in data.categorical or data.ignore."
            )
        grouping = "[, '']" if mark == "point" else "[. '']"
        return self._fetch(f"replace(regexp_replace({tidy}, '{grouping}', '', 'g'), ',', '.')")

    def _mark_of_file(self, name: str, column: str) -> str:
        """Values such as 1.234 read either way, so the file's other columns decide."""
        marked = self._one(f"SELECT min({column}) FROM cells WHERE regexp_matches({column}, '[.,]')")[0]
        if marked is None:
            return "point"
        point, comma = (f"regexp_full_match(cell, $${NUMBERS[mark]}$$)" for mark in ("point", "comma"))
        points, commas = self._one(
            f"SELECT bool_or({point} AND NOT {comma}), bool_or({comma} AND NOT {point}) "
            "FROM (UNPIVOT (FROM cells LIMIT 10000) ON COLUMNS(*) INTO NAME name VALUE cell)"
        )
        if points == commas:
            raise BadInput(
                f"{self.path}: {marked!r} in column {name} could have decimals or thousands. "
                "Set data.decimal=point or data.decimal=comma."
            )
        return "point" if points else "comma"

    def _fetch(self, expression: str) -> np.ndarray:
        query = f"SELECT coalesce(CAST({expression} AS DOUBLE), 'nan') AS value FROM cells"
        return np.asarray(self._db.execute(query).fetchnumpy()["value"])

    def text(self, name: str) -> Text:
        column = f"nfc_normalize(c{self.names.index(name)})"
        self._db.execute(
            f"CREATE OR REPLACE TABLE seen AS SELECT value, row_number() OVER (ORDER BY value) - 1 AS code "
            f"FROM (SELECT DISTINCT {column} AS value FROM cells) WHERE value IS NOT NULL"
        )
        query = f"SELECT coalesce(code, -1) AS code FROM cells LEFT JOIN seen ON {column} = value ORDER BY cells.rowid"
        codes = np.asarray(self._db.execute(query).fetchnumpy()["code"])
        return Text(codes, [row[0] for row in self._db.execute("SELECT value FROM seen ORDER BY code").fetchall()])


def _tidied(cell: str) -> str:
    """SQL for the cell without its padding, or NULL if it is missing. Trimming is slow, and few cells need it."""
    trimmed = f"trim({cell}, ' \t\u00a0')"
    is_tidy = f"ascii({cell}) BETWEEN 48 AND 57 AND ascii(right({cell}, 1)) BETWEEN 48 AND 57"
    return f"CASE WHEN {is_tidy} THEN {cell} WHEN lower({trimmed}) NOT IN {MISSING} THEN {trimmed} END"


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).split("Possible")[0].splitlines() if line.strip()]
    if "sniffing" in lines[0]:
        return "its rows do not all have the same number of fields, or a quote is not closed."
    return " ".join(lines[:3]).rstrip(".") + "."
