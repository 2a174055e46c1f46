"""How a table is to be read. It stands apart, so that opening a run of other data does not load DuckDB."""

from dataclasses import dataclass, field

MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
# Among categories, these may well be meant.
MISSING_NUMBER = ("none", "-", "--", ".", "unknown", "missing", "n.a.", "not available")


@dataclass
class Reading:
    """The keys of `data=csv` that say how to read a file, and what training found in each column."""

    encoding: str = "utf-8"
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    match_case: bool | None = None
    missing: list | None = None
    marks: dict[str, str] = field(default_factory=dict)

    def missing_words(self, among_numbers: bool = True) -> set[str]:
        if self.missing is None:
            return {"", *MISSING, *(MISSING_NUMBER if among_numbers else ())}
        given = self.missing if isinstance(self.missing, list) else [self.missing]
        return {"", *(str(word).lower() for word in given)}
