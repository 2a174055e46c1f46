"""Reading texts from a plain file or from JSON lines."""

import json
import unicodedata
from pathlib import Path

from trainer.data import paths
from trainer.data.table_files import key
from trainer.errors import BadInput, suggest

type Names = str | list[str] | None  # of the fields or columns that hold the text, as `data.text` gives them
JSON_LINES = (".jsonl", ".ndjson", ".json")


def listed(names: Names) -> list[str]:
    return [] if names is None else list(map(str, names if isinstance(names, list) else [names]))


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in JSON_LINES


def read(path: Path, encoding: str) -> str:
    text = paths.read_text(path, encoding)
    if "\0" in text:
        raise BadInput(f"{path} has NUL characters, so it is not {encoding} text. Set data.encoding, such as utf-16.")
    return text


def whole(path: Path, encoding: str) -> str:
    """Without the mark that DOS ends a file with."""
    text = read(path, encoding).rstrip("\x1a")
    if not text.strip():
        raise BadInput(f"{path} has no text. Name a file with text in it.")
    return composed(text)


def composed(text: str) -> str:
    """Systems differ in whether they save an accent with its letter or after it."""
    return unicodedata.normalize("NFC", text)


def each_text(path: Path, encoding: str, fields: Names) -> list[str]:
    """One for each line that is not blank. Several fields are joined by line ends."""
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(whole(path, encoding).split("\n"), 1) if line.strip()}
    if not is_json_lines(path):
        return list(lines.values())
    records = {number: _record(line, f"{path}: line {number}") for number, line in lines.items()}
    names = listed(fields) or [_obvious_field(next(iter(records.values())), path)]
    return [
        "\n".join(_field(record, name, f"{path}: line {number}") for name in names)
        for number, record in records.items()
    ]


def _record(line: str, where: str) -> dict[str, object]:
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON ({error.msg}, column {error.colno})"
    else:
        if isinstance(record, dict | str):
            return {key(name): one for name, one in record.items()} if isinstance(record, dict) else {"text": record}
        cause = "is no JSON object"
    raise BadInput(f'{where} {cause}. Put one object on each line, such as {{"text": "..."}}.')


def _obvious_field(record: dict[str, object], path: Path) -> str:
    names = [name for name, value in record.items() if isinstance(value, str)]
    if "text" in record or not names:
        return "text"
    if len(names) > 1:
        raise BadInput(
            f"{path} has text in the fields {', '.join(names)}. "
            f"Choose one with data.text={names[0]}, or join them with 'data.text=[{','.join(names)}]'."
        )
    return names[0]


def _field(record: dict[str, object], name: str, where: str) -> str:
    if key(name) not in record:
        raise BadInput(f"{where} has no field {name}. Fix that line, or set data.text. {suggest(name, record)}")
    value = record[key(name)]
    if not isinstance(value, str):
        raise BadInput(f"{where} has {json.dumps(value)[:40]} for {name}, which is no text. Fix or remove that line.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{where} has half of a \\u pair in {name}. Fix or remove that line.") from None
    return composed(value)
