"""Compiles families of kernels to object code. It runs in a process of its own, so that training never loads Numba.

Usage: python -m trainer.kernels.build MACHINE_AS_JSON FOLDER FAMILY...
"""

import importlib
import json
import os
import sys
import tempfile
import zipfile
from dataclasses import asdict
from pathlib import Path

import llvmlite.binding as llvm

from trainer.kernels import library
from trainer.kernels.machine import BFLOAT16_VARIABLE, VARIABLE, Machine

BASE_MODULES = ("base.op", "base.product", "base.threads")


def main(machine: Machine, folder: Path, families: list[str]) -> None:
    # Numba would optimise each function again for every caller. Here it only translates, and LLVM optimises once.
    os.environ |= {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "NUMBA_BOUNDSCHECK": "0"}
    os.environ |= {VARIABLE: machine.isa, BFLOAT16_VARIABLE: "yes" * machine.multiplies_bfloat16}
    if machine.multiplies_bfloat16:  # Numba also compiles for itself, and must know the instruction
        os.environ |= {"NUMBA_CPU_NAME": machine.cpu, "NUMBA_CPU_FEATURES": machine.features, "NUMBA_ENABLE_AVX": "1"}
    from trainer.kernels.base import native, op

    for module in BASE_MODULES:
        importlib.import_module(f"trainer.kernels.{module}")
    for family in sorted(families, key=lambda name: name != library.BASE):
        if family != library.BASE:
            native.exports.clear()
            op.signatures.clear()
            importlib.import_module(f"trainer.kernels.ops.{family}")
        code = _object_code(_linked(native.exports), machine)
        # Whole or not at all, since another process may be reading.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with zipfile.ZipFile(draft := Path(scratch, "draft"), "w") as archive:
                archive.writestr(library.CODE, code)
                archive.writestr(library.OPS, json.dumps([asdict(one) for one in op.signatures]))
            draft.replace(library.archive_of(folder, family))


def _linked(exports: dict) -> llvm.ModuleRef:
    import numba

    from trainer.kernels.base import native

    # Numba links each function into this process too, where none of them is ever called.
    for symbol in [*exports, *library.BASE_SYMBOLS, *library.TENSORFLOW_SYMBOLS]:
        llvm.add_symbol(symbol, 1)
    whole = llvm.parse_assembly("")
    for symbol, (function, signature) in exports.items():
        compiled = numba.cfunc(signature, **native.OPTIONS)(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = symbol
        whole.link_in(part)
    for value in [*whole.functions, *whole.global_variables]:
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    return whole


def _object_code(module: llvm.ModuleRef, machine: Machine) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The loader may put two families, or code and its constants, gigabytes apart.
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=3, reloc="static", codemodel="large"
    )
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    # Only the second round sees that a function cannot fail, and drops Numba's code for that case.
    for level in (3, 1):
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_unrolling = False  # many of our loops are short, and the tiles are unrolled already
        passes = llvm.create_pass_builder(target, options)
        passes.getModulePassManager().run(module, passes)
    # What is left of Numba's runtime would be missing where the code is loaded.
    if needed := [one.name for one in module.functions if one.name.startswith(("numba_", "NRT_", "Py"))]:
        raise RuntimeError(f"A kernel can raise or allocate, for which it needs {needed}.")
    return target.emit_object(module)


if __name__ == "__main__":
    main(Machine(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3:])
