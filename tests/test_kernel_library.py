"""How kernels are compiled, cached, and run side by side."""

import os
import shutil
import signal
import struct
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import REPOSITORY

from trainer.compilation import rewrites
from trainer.compilation.plan import Plan, Savings
from trainer.compilation.rewrites.on_kernels.convolution import dense
from trainer.config.schema import REWRITES
from trainer.kernels import library, machine
from trainer.kernels.library import BuildFailed, Library
from trainer.kernels.machine import Machine

FAMILIES = rewrites.kernels_of(Plan(rewrites=REWRITES, savings=Savings(chunked_loss=True)))


def test_every_family_has_a_rewrite():
    assert {file.stem for file in (REPOSITORY / "trainer/kernels/ops").glob("[a-z]*")} == set(FAMILIES)


@pytest.mark.parametrize("isa", machine.VECTORS)
def test_kernels_are_right_at_the_other_vector_widths_too(isa, process, monkeypatch):
    if isa == Machine.host().isa:
        pytest.skip("test_kernels.py itself runs this one")
    monkeypatch.setenv(machine.VARIABLE, isa)
    tests = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        Path("inner").resolve(),
        REPOSITORY / "tests/test_kernels.py",
    ]
    assert " passed" in process(*tests, program=("-m", "pytest"), timeout=900).out


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "", "neon"), 183),
        (Machine("x86_64-unknown-linux-gnu", "znver4", "+avx512bf16", "avx512"), 62),
    ],
    ids=["arm", "avx512"],
)
def test_kernels_compile_for_other_processors(target, elf_machine):
    Library(target, Path()).wait_for(FAMILIES)
    codes = [zipfile.ZipFile(file).read(library.CODE) for file in Path().glob("kernels/*/*.zip")]
    assert [struct.unpack_from("<H", code, 18)[0] for code in codes] == [elf_machine] * (len(FAMILIES) + 1)
    if target.multiplies_bfloat16:
        zipfile.ZipFile(next(Path().glob("kernels/*/base.zip"))).extract(library.CODE)
        assert "vdpbf16ps" in subprocess.check_output(["objdump", "-d", library.CODE], text=True)


def test_the_cache_serves_later_processes_and_a_damaged_file_is_compiled_again():
    first, second = (Library(Machine.host(), Path()) for _ in range(2))
    assert not first.is_ready(["activation"]) and not second.is_ready(["activation"])
    first.wait_for(["activation"])
    second.wait_for(["activation"])
    assert Library(Machine.host(), Path()).has(["activation"])
    [file] = Path().glob("kernels/*/activation.zip")
    assert sorted(one.name for one in file.parent.iterdir()) == ["activation.zip", "base.zip"]
    file.write_bytes(file.read_bytes()[:200] + bytes(50) + file.read_bytes()[250:])
    later = Library(Machine.host(), Path())
    assert later.has([]) and not later.has(["activation"])
    later.wait_for(["activation"])
    assert Library(Machine.host(), Path()).has(["activation"])


def test_compiling_can_be_paused_and_goes_on_for_whoever_waits():
    kernels = Library(Machine.host(), Path())
    assert not kernels.is_ready([])
    while not kernels.compiling_seconds():
        time.sleep(0.01)
    kernels.pause(True)
    assert os.waitid(os.P_PID, kernels._builder.pid, os.WSTOPPED).si_status == signal.SIGSTOP
    kernels.wait_for([])
    assert kernels.has([]) and not kernels.compiling_seconds()


def test_a_cache_that_cannot_be_written_costs_time_only():
    Path("a file").touch()
    kernels = Library(Machine.host(), Path("a file"))
    kernels.wait_for([])
    assert kernels.has([])


def test_a_compiler_that_dies_is_reported_and_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    kernels = Library(Machine.host(), Path())
    for attempt in (kernels.wait_for, kernels.is_ready):
        with pytest.raises(BuildFailed, match="status 1"):
            attempt([])


def test_more_ops_at_once_than_there_are_slots_all_give_the_same_bits():
    random = np.random.default_rng(0)
    x, kernel = (tf.constant(random.normal(size=shape), tf.float32) for shape in ((500, 64), (64, 96)))
    product = tf.function(lambda x: dense(x, kernel, None)).get_concrete_function(x)
    first = product(x).numpy()
    np.testing.assert_allclose(first, x.numpy() @ kernel.numpy(), atol=1e-4)
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda _: np.array_equal(product(x), first), range(3000)))
