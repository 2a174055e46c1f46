"""A CSV or Parquet file as named columns of cells, held by DuckDB."""

import csv
import glob
import io
import re
import statistics
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np

from trainer.data import paths
from trainer.errors import BadInput, suggest

CELLS_PER_QUERY = 10_000  # at least, since a query on a wide table takes milliseconds however little it reads
MIN_SPECTRUM = 8  # so many rising numbers in a first line are names, such as wavelengths


def key(name: object) -> str:
    """Columns match whatever their letter case, spacing or way of saving accents."""
    return " ".join(unicodedata.normalize("NFC", str(name)).lower().split())


class TableFile:
    """`header` says whether the first line has names, if that is known. Empty rows are dropped unless kept."""

    def __init__(self, path: Path, encoding: str, header: bool | None = None, keep_empty_rows: bool = False) -> None:
        self.path, self.is_parquet = path, path.suffix.lower() in (".parquet", ".pq")
        # Extensions would be downloaded on demand, and a path must never reach the network.
        self._db = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
        self._db.execute("SET enable_progress_bar = false")
        try:
            named = self._load_parquet() if self.is_parquet else self._load_csv(encoding, header, keep_empty_rows)
        except duckdb.Error as error:
            raise BadInput(f"{path} cannot be read as a table: {_first_lines(error)} Fix that in the file.") from None
        self.rows, self._width = self._db.table("raw").shape
        self._positions, self._fetched = list(named), dict[int, np.ndarray]()
        self.name(list(named.values()))
        if not self.rows:
            raise BadInput(f"{path} has a header but no rows.")

    def name(self, names: list[str]) -> None:
        self.names, self._places = names, {key(name): place for place, name in enumerate(names)}
        if repeated := [name for name, count in Counter(map(key, names)).items() if count > 1]:
            raise BadInput(f"{self.path} has two columns named {repeated[0]}. Rename one.")

    def find(self, name: object) -> str:
        if not self.has(name):
            raise BadInput(f"{self.path} has no column {name}. {suggest(str(name), self.names)}")
        return self.names[self._places[key(name)]]

    def has(self, name: object) -> bool:
        return key(name) in self._places

    def place(self, name: str) -> int:
        """In SQL, columns go by number, so that no name from the file becomes part of a query."""
        return self._positions[self._places[key(name)]]

    def cells(self, name: str) -> list[str]:
        """As they are written."""
        if (place := self.place(name)) not in self._fetched:
            places = range(place, min(place + CELLS_PER_QUERY // self.rows + 1, self._width))
            picked = ", ".join(f"coalesce(#{one + 1}, '')" for one in places)
            self._fetched = dict(zip(places, self.arrays(f"SELECT {picked} FROM raw"), strict=True))
        return self._fetched[place].tolist()

    @property
    def every_cell(self) -> str:
        """SQL for each `cell`, row after row, with its `place`. An expression per column would be slow to plan."""
        rows = "SELECT rowid AS row, [*COLUMNS(*)] AS cells FROM raw"
        return f"(SELECT row, unnest(range({self._width})) AS place, unnest(cells) AS cell FROM ({rows}))"

    def arrays(self, sql: str, *parameters: object, **tables: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name, table in tables.items():
            self._db.register(name, table)
        return list(self._db.execute(sql, parameters).fetchnumpy().values())

    def _load_parquet(self) -> dict[int, str]:
        source = self._db.read_parquet(glob.escape(str(self.path.resolve())))
        self._db.register("source", source)
        cells = (f"#{place + 1}::VARCHAR AS c{place}" for place in range(len(source.columns)))
        self._db.execute(f"CREATE TABLE raw AS SELECT {', '.join(cells)} FROM source")
        return dict(enumerate(source.columns))

    def _load_csv(self, encoding: str, header: bool | None, keep_empty_rows: bool) -> dict[int, str]:
        """The names, by their columns' places."""
        text = paths.read_text(self.path, encoding).rstrip("\x1a")
        if "\0" in text:
            raise BadInput(f"{self.path} is not {encoding} text. Save it as CSV, or set data.encoding, such as utf-16.")
        # Lines of nothing but separators are a spreadsheet's empty rows. They would mislead the sniffer.
        empty = r"\A(\n[ \t,;|]*(?=\n))+|\n *(?=\s*\Z)" if keep_empty_rows else r"\n[ \t,;|]*(?=\n|\Z)"
        with tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, "table.csv")
            plain.write_text(re.sub(empty, "", "\n" + text)[1:], encoding="utf-8")
            self._db.execute(
                "CREATE TABLE raw AS FROM read_csv(?, all_varchar = true, header = false, quote = '\"', comment = '')",
                [str(plain)],
            )
        top = [[(cell or "").strip() for cell in row] for row in self._db.execute("FROM raw LIMIT 20").fetchall()]
        if not top:
            raise BadInput(f"{self.path} is empty. Name a file with data in it.")
        if len(top[0]) == 1:
            self._refuse_uneven_rows(text)
        # A title that a spreadsheet padded with separators fills one cell of its row.
        first = next((number for number, row in enumerate(top) if sum(map(bool, row)) > 1), 0)
        if header is False:
            named = {place: f"column{place + 1}" for place in range(len(top[0]))}
        else:
            named = {place: cell for place, cell in enumerate(top[first]) if cell}
        self._db.execute("DELETE FROM raw WHERE rowid <= ?", [-1 if header is False else first])
        names = list(named.values())
        if len(names) > 1 and header is not False and not _is_data(top[first], []):
            same = " AND ".join(f"trim(#{place + 1}) = ?" for place in list(named)[:8])
            if len(again := self.arrays(f"SELECT rowid FROM raw WHERE {same} LIMIT 1", *names[:8])[0]):
                raise BadInput(f"{self.path} repeats its header in data row {again[0] - first}. Remove that row.")
        if header is None and _is_data(top[first], top[first + 1 :]):
            raise BadInput(
                f"{self.path} starts with {', '.join(names[:3])}, which look like data and not names. If it has no "
                f"header, set data.header=false: its columns are then column1 to column{len(top[0])}. "
                "If those are names, set data.header=true."
            )
        return named

    def _refuse_uneven_rows(self, text: str) -> None:
        """Finding no separator that fits every row, the sniffer takes each line for one cell."""
        separator = max(",;\t|", key=text.count)
        reader = csv.reader(io.StringIO(text), delimiter=separator)
        widths = {number: len(row) for number, row in enumerate(reader, 1) if any(row) or len(row) > 1}
        usual = statistics.mode(widths.values())
        if odd := [line for line, width in widths.items() if width != usual > 1]:
            raise BadInput(
                f"{self.path}: line {odd[-1]} has {widths[odd[-1]]} fields, where most have {usual}. Fix or remove it."
            )


def _is_data(first: list[str], rows: list[list[str]]) -> bool:
    """Whether a first line is mostly numbers, other than a count or a spectrum, and values that occur below it."""
    numbers = [
        float(cell.replace(",", ".")) for cell in first if re.fullmatch(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?", cell)
    ]
    steps = np.diff(numbers)
    is_count = all(steps == 1) and all(number.is_integer() for number in numbers)
    are_names = is_count or (len(numbers) >= MIN_SPECTRUM and (all(steps > 0) or all(steps < 0)))
    recurring = sum(cell in below for cell, *below in zip(first, *rows, strict=True) if any(map(str.isalpha, cell)))
    return 2 * (recurring + (0 if are_names and not recurring else len(numbers))) >= sum(map(bool, first)) > 0


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).split("Possible")[0].splitlines() if line.strip()]
    if "sniffing" in lines[0]:
        return "its rows do not all have the same number of fields, or a quote is not closed."
    return " ".join(lines[:3]).rstrip(".") + "."
