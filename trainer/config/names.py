"""Text as part of a folder's name."""

import re


def slug(text: str) -> str:
    return re.sub(r"[^\w.=,-]+", "_", str(text)).strip("_.")[:120]
