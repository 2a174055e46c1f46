"""The compiled kernels: built by another process, kept on disk, and loaded into this one."""

import atexit
import functools
import hashlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from trainer.kernels.machine import Machine
from trainer.kernels.signature import Signature

BASE = "base"  # the family that all others call
BACKGROUND = 10  # a niceness that gets idle time, and a tenth of a busy core
CODE, OPS = "code.o", "ops.json"
BASE_SYMBOLS = [f"trainer_{name}" for name in ("run_job", "batch_reduce", "matmul", "pack")]
TENSORFLOW_SYMBOLS = [
    f"TF_{name}"
    for names in (
        "NewStatus DeleteStatus SetStatus GetCode OpKernelContext_Failure",
        "GetInput AllocateOutput NumDims Dim TensorData DeleteTensor",
        "GetInputTensorFromVariable TensorType TensorElementCount TensorByteSize",
    )
    for name in names.split()
]


class BuildFailed(RuntimeError):
    pass


def archive_of(folder: Path, family: str) -> Path:
    return folder / f"{family}.zip"


class Library:
    """The kernels for one machine. A family is compiled once, for every shape."""

    def __init__(self, machine: Machine, cache: Path) -> None:
        self.machine, self._folder = machine, cache / "kernels" / _version(machine)
        self._built: dict[str, tuple[bytes, list[Signature]]] = {}
        self._builder: subprocess.Popen | None = None
        self._loaded: set[str] = set()
        self._failure: str | None = None

    def has(self, families: Iterable[str]) -> bool:
        return all(map(self._read, [BASE, *families]))

    def is_ready(self, families: Iterable[str], niceness: int = BACKGROUND) -> bool:
        """If not, compiling goes on in the background."""
        if self._builder and self._builder.poll() is not None:
            self._collect(self._builder)
        if not (missing := [family for family in dict.fromkeys([BASE, *families]) if not self._read(family)]):
            return True
        if self._failure:
            raise BuildFailed(self._failure)
        self._builder = self._builder or self._start(missing, niceness)
        return False

    def wait_for(self, families: Iterable[str]) -> None:
        families = list(families)
        while not self.is_ready(families, niceness=0) and self._builder:
            self.pause(False)
            self._builder.wait()

    def pause(self, paused: bool) -> None:
        """The compiling, if any goes on."""
        if self._builder:
            self._builder.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def compiling_seconds(self) -> float:
        """Of processor time, that the compiling which goes on has taken."""
        if not self._builder or self._builder.poll() is not None:
            return 0.0
        return sum(psutil.Process(self._builder.pid).cpu_times()[:2])

    def load(self, family: str) -> list[Signature]:
        import llvmlite.binding as llvm

        self.wait_for([family])
        for name in (name for name in (BASE, family) if name not in self._loaded):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._built[name][0]))
            self._engine.finalize_object()
            self._loaded.add(name)
        return self._built[family][1]

    def address(self, name: str) -> int:
        return self._engine.get_function_address(f"trainer_{name}")

    @functools.cached_property
    def _engine(self) -> Any:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.machine.triple).create_target_machine()
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)

    def _read(self, family: str) -> bool:
        # A damaged archive fails its checksum, and is compiled again.
        if family not in self._built:
            with (
                suppress(OSError, zipfile.BadZipFile, KeyError),
                zipfile.ZipFile(archive_of(self._folder, family)) as file,
            ):
                self._built[family] = (file.read(CODE), [Signature(**one) for one in json.loads(file.read(OPS))])
        return family in self._built

    def _start(self, families: list[str], niceness: int) -> subprocess.Popen:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self._folder, os.W_OK):
            self._elsewhere = tempfile.TemporaryDirectory()
            self._folder = Path(self._elsewhere.name)
        self._asked, self._log = families, tempfile.TemporaryFile("w+")  # noqa: SIM115
        arguments = [json.dumps(asdict(self.machine)), str(self._folder.absolute()), *families]
        builder = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainer.kernels.build", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,  # so that Linux ends it, should we be killed while it is paused
        )
        atexit.register(builder.kill)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, builder.pid, os.nice(0) + niceness)
        return builder

    def _collect(self, builder: subprocess.Popen) -> None:
        self._builder = None
        with self._log as log:
            if not all(map(self._read, self._asked)):
                log.seek(0)
                self._failure = log.read().strip() or f"The compiler ended with status {builder.returncode}."


def _version(machine: Machine) -> str:
    """Of all that the object code depends on."""
    digest = hashlib.sha256(repr([machine, *map(importlib.metadata.version, ("numba", "llvmlite"))]).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]
