"""Reading texts from a plain file or from JSON lines."""

import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.data import paths
from trainer.data.table_files import key
from trainer.errors import BadInput, suggest

type Names = str | list[str] | None  # of the fields or columns that hold the text, as `data.text` gives them
JSON_LINES = (".jsonl", ".ndjson", ".json")
FORM = 'Put one object on each line, such as {"text": "..."}, or all of them in one array.'


def listed(names: Names) -> list[str]:
    return [] if names is None else list(map(str, names if isinstance(names, list) else [names]))


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in JSON_LINES


def whole(path: Path, encoding: str) -> str:
    if not (text := paths.read_text(path, encoding)).strip():
        raise BadInput(f"{path} has no text. Name a file with text in it.")
    return composed(text)


def composed(text: str) -> str:
    """Systems differ in whether they save an accent with its letter or after it."""
    return unicodedata.normalize("NFC", text)


def lines(path: Path, encoding: str) -> list[str]:
    """Those that are not blank."""
    return list(_numbered_lines(whole(path, encoding)).values())


def each_text(path: Path, encoding: str, fields: Names) -> list[str]:
    """One for each line that is not blank, or each item of a JSON array. Several fields are joined by line ends."""
    if not is_json_lines(path):
        return lines(path, encoding)
    records = {where: _record(value, where) for where, value in _values(whole(path, encoding), path).items()}
    if not records:
        raise BadInput(f"{path} has no text. Name a file with text in it.")
    names = listed(fields) or [_obvious_field(records.values(), path)]
    return ["\n".join(_field(record, name, where) for name in names) for where, record in records.items()]


def _numbered_lines(text: str) -> dict[int, str]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _values(text: str, path: Path) -> dict[str, object]:
    """By where they stand in the file."""
    if text.lstrip().startswith("["):
        return {f"{path}: item {number}": item for number, item in enumerate(_parsed(text, path, 1), 1)}
    return {f"{path}: line {number}": _parsed(line, path, number) for number, line in _numbered_lines(text).items()}


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise BadInput(f"{path}: line {line} is not valid JSON ({error.msg}, column {error.colno}). {FORM}") from None


def _record(value: object, where: str) -> dict[str, object]:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise BadInput(f"{where} is no JSON object. {FORM}")
    return {key(name): one for name, one in value.items()}


def _obvious_field(records: Iterable[dict[str, object]], path: Path) -> str:
    """By every record: where the first lacks its text, a date or an id would pass for that."""
    names: dict[str, None] = {}
    for record in records:
        if "text" in record:
            return "text"
        names |= {name: None for name, value in record.items() if isinstance(value, str)}
    first = next(iter(names), "text")
    if len(names) > 1:
        raise BadInput(
            f"{path} has text in the fields {', '.join(names)}. "
            f"Choose one with data.text={first}, or join them with 'data.text=[{','.join(names)}]'."
        )
    return first


def _field(record: dict[str, object], name: str, where: str) -> str:
    if key(name) not in record:
        raise BadInput(f"{where} has no field {name}. Add it, or set data.text. {suggest(name, record)}")
    value = record[key(name)]
    if not isinstance(value, str):
        raise BadInput(f"{where} has {json.dumps(value)[:40]} for {name}, which is no text. Fix or remove it.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{where} has half of a \\u pair in {name}. Fix or remove it.") from None
    return composed(value)
