"""A CSV or Parquet file as named columns of cells, held by DuckDB."""

import glob
import re
import tempfile
import unicodedata
import weakref
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np

from trainer.data import table_csv
from trainer.data.table_reading import Reading
from trainer.errors import BadInput, suggest

CELLS_PER_QUERY = 10_000  # at least, since a query on a wide table takes milliseconds however little it reads
MAX_NUMBERED_CLASSES = 20  # more distinct numbers than this are amounts
SAMPLE_ROWS = 1000
FRACTION_TYPE = re.compile(r"FLOAT|DOUBLE|DECIMAL\(\d+,[1-9]\d*\)")
CANNOT_GROUP_THOUSANDS = re.compile(r"[.,](\d{1,2}|\d{4,})(?!\d)|(?<!\d)(0?|\d{4,})[.,]\d|\d[eE]")
# By a column's decimal mark, SQL for a `cell` as DuckDB's cast takes it. The cast fails on any other mark.
CASTABLE = {
    "point": "cell",
    "comma": "replace(replace(cell, '.', '!'), ',', '.')",
    "none": "if(contains(cell, '.'), NULL, cell)",
}


def key(name: object) -> str:
    """Columns match whatever their letter case, spacing or way of saving accents."""
    return " ".join(unicodedata.normalize("NFC", str(name)).lower().split())


class TableFile:
    """Empty rows are dropped unless kept. In SQL, columns go by number, so that no name becomes part of a query."""

    def __init__(self, path: Path, reading: Reading, keep_empty_rows: bool = False) -> None:
        self.path, self.reading, self.is_parquet = path, reading, path.suffix.lower() in (".parquet", ".pq")
        # Extensions would be downloaded on demand, and a path must never reach the network.
        self._db = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
        self._db.execute("SET enable_progress_bar = false")
        self._fetched: dict[int, np.ndarray] = {}
        self._fractions: list[int] = []  # the columns that Parquet stores as numbers with decimals
        try:
            self._source = self._open_parquet() if self.is_parquet else self._open_csv(keep_empty_rows)
            sample = self._db.execute(f"{self._source} LIMIT {SAMPLE_ROWS}")
            own_names = [column[0] for column in sample.description]
            top = [[(cell or "").strip() for cell in row] for row in sample.fetchall()]
            self._header, self._rows_above = (
                (dict(enumerate(own_names)), 0) if self.is_parquet else table_csv.find_header(top, reading.header)
            )
            self._load(top[self._rows_above :])
        except duckdb.Error as error:
            raise BadInput(f"{path} cannot be read as a table: {_first_lines(error)} Fix that in the file.") from None
        if self._rows_above:
            self._check_header(top[self._rows_above - 1], top[self._rows_above : 20])
        self.name(list(self._header.values()))
        if not self.rows:
            raise BadInput(f"{path} has a header but no rows.")

    def name(self, names: list[str]) -> None:
        if repeated := [name for name, count in Counter(map(key, names)).items() if count > 1]:
            raise BadInput(f"{self.path} has two columns named {repeated[0]}. Rename one.")
        self.names, self._spelled = names, {key(name): name for name in names}
        self._places = dict(zip(names, self._header, strict=True))

    def find(self, name: object) -> str:
        if not self.has(name):
            raise BadInput(f"{self.path} has no column {name}. {suggest(str(name), self.names)}")
        return self._spelled[key(name)]

    def has(self, name: object) -> bool:
        return key(name) in self._spelled

    def cells(self, name: str) -> list[str]:
        """As they are written."""
        if (place := self._places[name]) not in self._fetched:
            if place not in self._stored:
                self._store(list(self._header))
            places = self._stored[self._stored.index(place) :][: CELLS_PER_QUERY // self.rows + 1]
            texts = self.arrays(f"SELECT {', '.join(f'c{one}' for one in places)} FROM stored")
            self._fetched = dict(zip(places, texts, strict=True))
        return np.ma.filled(self._fetched[place], "").tolist()

    def plain_numbers(self, name: str) -> tuple[np.ndarray, str] | None:
        """The column and its decimal mark, if DuckDB could cast every cell that is not missing."""
        return self._plain.get(self._places[name])

    def decimal(self, name: str) -> str | None:
        """A column's decimal mark, where that need not be guessed."""
        return "point" if self._places[name] in self._fractions else self.reading.decimal

    def arrays(self, sql: str, **tables: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name, table in tables.items():
            self._db.register(name, table)
        return list(self._db.execute(sql).fetchnumpy().values())

    def _load(self, sample: list[list[str]]) -> None:
        """One pass stores the text, and casts the columns whose first cells are plain numbers."""
        missing, as_text, by_mark = self.reading.missing_words(), [], dict[str, list[int]]()
        for place in self._header:
            distinct = [cell for cell in {row[place] for row in sample} if cell.lower() not in missing]
            if mark := "point" if place in self._fractions else _plain_mark(distinct):
                by_mark.setdefault(mark, []).append(place)
            # To store text takes as long as to read it, and that of amounts is seldom asked for.
            if not mark or len(distinct) <= MAX_NUMBERED_CLASSES:
                as_text.append(place)
        self._db.execute("SET VARIABLE missing = ?", [list(missing)])
        casts = [f"{_as_numbers(places, mark)} AS {mark}" for mark, places in by_mark.items()]
        self._store(as_text, *casts, f"{self._is_like_header()} AS is_like_header")
        self.rows = int(self.arrays("SELECT count(*) FROM stored")[0][0])
        self._plain: dict[int, tuple[np.ndarray, str]] = {}
        for mark, places in by_mark.items():
            numbers = self.arrays(f"SELECT unnest({mark}) FROM stored")[0].reshape(-1, len(places))
            for at in np.flatnonzero(np.isfinite(numbers).any(0) & ~np.isinf(numbers).any(0)):
                self._plain[places[at]] = numbers[:, at], mark

    def _is_like_header(self) -> str:
        """SQL for whether a row starts with the header's cells."""
        self._db.execute("SET VARIABLE names = ?::VARCHAR[]", [list(self._header.values())])
        same = [f"trim(#{place + 1}) = getvariable('names')[{at}]" for at, place in enumerate(self._header, 1)]
        # Only within `if` does a comparison that fails spare the others.
        return f"if({' AND '.join(same[:8]) or 'false'}, true, false)"

    def _store(self, places: list[int], *computed: str) -> None:
        columns = ", ".join([*(f"#{place + 1} AS c{place}" for place in places), *computed])
        self._db.execute(f"CREATE OR REPLACE TABLE stored AS SELECT {columns} FROM ({self._source})")
        self._db.execute("DELETE FROM stored WHERE rowid < ?", [self._rows_above])
        self._stored = places

    def _open_parquet(self) -> str:
        self._db.execute("SET VARIABLE path = ?", [glob.escape(str(self.path.resolve()))])
        types = self.arrays("DESCRIBE FROM read_parquet(getvariable('path'))")[1]
        self._fractions = [place for place, kind in enumerate(types) if FRACTION_TYPE.fullmatch(kind)]
        return "SELECT COLUMNS(*)::VARCHAR FROM read_parquet(getvariable('path'))"

    def _open_csv(self, keep_empty_rows: bool) -> str:
        """SQL for its rows, with what the sniffer found, since that is slow to find again."""
        text = table_csv.tidied_text(self.path, self.reading.encoding, keep_empty_rows)
        copy = tempfile.NamedTemporaryFile()  # noqa: SIM115, since `cells` may read it again
        weakref.finalize(self, copy.close)
        Path(copy.name).write_text(text, encoding="utf-8")
        options = "all_varchar = true, header = false, quote = '\"', comment = ''"
        is_one_column = self.reading.header is not False and table_csv.ONE_COLUMN.fullmatch(text)
        options += ", delim = ';'" if is_one_column else ""
        sniffed = self._db.execute(f"SELECT Prompt, len(Columns) FROM sniff_csv(?, {options})", [copy.name])
        [(query, width)] = sniffed.fetchall()
        if width == 1 and not is_one_column:
            table_csv.refuse_uneven_rows(self.path, text)
        return query.rstrip("; ")

    def _check_header(self, first: list[str], below: list[list[str]]) -> None:
        names = list(self._header.values())
        again = self.arrays("SELECT rowid FROM stored WHERE is_like_header LIMIT 1")[0] + 1 - self._rows_above
        if len(again) and len(names) > 1 and not table_csv.is_data(first, []):
            raise BadInput(f"{self.path} repeats its header in data row {again[0]}. Remove that row.")
        if self.reading.header is None and table_csv.is_data(first, below):
            raise BadInput(
                f"{self.path} starts with {', '.join(names[:3])}, which look like data and not names. If it has no "
                f"header, set data.header=false: its columns are then column1 to column{len(first)}. "
                "If those are names, set data.header=true."
            )


def _plain_mark(cells: list[str]) -> str | None:
    """A key of CASTABLE, if these are plain numbers that leave no doubt of their decimal mark."""
    if not all(map(table_csv.PLAIN_NUMBER.fullmatch, cells)):
        return None
    joined = " ".join(cells)
    marks = [mark for mark, sign in (("point", "."), ("comma", ",")) if sign in joined] or ["none"]
    is_clear = marks == ["none"] or CANNOT_GROUP_THOUSANDS.search(joined)
    return marks[0] if len(marks) == 1 and is_clear else None


def _as_numbers(places: list[int], mark: str) -> str:
    """SQL for a list of these cells, with NaN for a missing one and infinity for any other that is no number.

    An expression for each column would take minutes to plan on a wide table.
    """
    # The cast alone would take `nan`, `inf` and `1_000`.
    number = f"if(cell < 'A' AND NOT contains(cell, '_'), TRY_CAST({CASTABLE[mark]} AS DOUBLE), NULL)"
    other = "if(cell IS NULL OR list_contains(getvariable('missing'), lower(cell)), 'nan', 'inf')::DOUBLE"
    cells = ", ".join(f"#{place + 1}" for place in places)
    return f"list_transform([{cells}], lambda cell: coalesce({number}, {other}))"


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).split("Possible")[0].splitlines() if line.strip()]
    if "sniffing" in lines[0]:
        return "its rows do not all have the same number of fields, or a quote is not closed."
    return " ".join(lines[:3]).rstrip(".") + "."
