"""The rules of docs/architecture.md."""

import ast
import re

from support import REPOSITORY

PACKAGE = REPOSITORY / "trainer"
SOURCES = sorted(PACKAGE.rglob("*.py"))
# Imports run downwards only: each package may use those of later rows.
LAYERS = [
    {"__main__"},
    {"cli", "__init__"},
    {"api"},
    {"run"},
    {"inference", "diagnostics"},
    {"reports"},
    {"tuning"},
    {"storage"},
    {"engine"},
    {"compilation", "feeds"},
    {"kernels", "models"},
    {"data"},
    {"devices"},
    {"config"},
    {"internals"},
    {"errors", "aliases"},
]
# Nor do these use each other, though the order would let them.
APART = {"inference": {"tuning"}, "reports": {"feeds", "data"}}


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def imported(file):
    names = [f"{node.module}.{alias.name}" for node in nodes(file, ast.ImportFrom) for alias in node.names]
    return names + [alias.name for node in nodes(file, ast.Import) for alias in node.names]


def package_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_run_downwards():
    depth = {name: number for number, row in enumerate(LAYERS) for name in row}
    for file in SOURCES:
        own = package_of(file)
        used = {name.split(".")[1] for name in imported(file) if name.startswith("trainer.")} - {own}
        assert [name for name in used if depth[name] <= depth[own] or name in APART.get(own, ())] == [], file


def test_reports_see_the_loop_through_a_snapshot_alone():
    for file in (file for file in SOURCES if package_of(file) == "reports" or file.name == "profiler.py"):
        assert not [
            name for name in imported(file) if name.startswith(("trainer.engine.loop", "trainer.engine.session"))
        ]


def test_only_the_run_claims_a_folder():
    assert [file.name for file in SOURCES if ".claim(" in file.read_text()] == ["folders.py"]


def test_nothing_else_is_private():
    for file in (file for file in SOURCES if package_of(file) != "internals"):
        assert not [name for name in imported(file) if name.startswith(("keras.src", "tensorflow."))], file
        foreign = [
            ast.unparse(node)
            for node in nodes(file, ast.Attribute)
            if node.attr[0] == "_" != node.attr[1] and ast.unparse(node.value) != "self"
        ]
        assert [name for name in foreign if not name.endswith(("._replace", "os._exit"))] == [], file
        # Nor by name, for `getattr` or as a keyword.
        names = [node.value for node in nodes(file, ast.Constant)] + [node.arg for node in nodes(file, ast.keyword)]
        private = {name for name in names if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*(?<!_)", name)}
        assert private <= {"_trainer_session", "_trainer_run", "_layout", "_train", "_val", "_test"}, (
            file
        )  # our own, and suffixes
