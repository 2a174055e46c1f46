"""Finding the user's files."""

from pathlib import Path

from trainer.errors import BadInput


def existing(path: object, folder: bool = False) -> Path:
    found = Path(str(path)).expanduser()
    if not found.exists():
        raise BadInput(f"{found} does not exist. Check the path; it is taken from the folder that you run in.")
    if found.is_dir() != folder:
        raise BadInput(f"{found} is a {'file' if folder else 'folder'}. Name a {'folder' if folder else 'file'}.")
    if not folder and found.stat().st_size == 0:
        raise BadInput(f"{found} is empty. Name a file with data in it.")
    return found


def read_text(path: Path, encoding: str) -> str:
    """With `\\n` line ends, and neither a byte-order mark nor DOS's end mark, however it was saved."""
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise BadInput(
            f"{path} is not {encoding} text. Save it as UTF-8, or set data.encoding, such as cp1252 or utf-16."
        ) from None
    except LookupError:
        raise BadInput(f"data.encoding={encoding} is not known. Try utf-8, cp1252 or utf-16.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(
            f"{path}: line {line} has a NUL character. Remove it, or, if the file is not {encoding} text, "
            "set data.encoding, such as utf-16."
        )
    return text
