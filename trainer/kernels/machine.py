"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass

from trainer.errors import BadInput, suggest

VARIABLE = "TRAINER_KERNELS_ISA"
BFLOAT16_VARIABLE = "TRAINER_KERNELS_BFLOAT16"  # by which the compiling process tells its own modules
# The floats in a vector register, and the number of such registers.
VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}


@dataclass(frozen=True)
class Machine:
    """In LLVM's words."""

    triple: str
    cpu: str
    features: str
    isa: str

    @property
    def multiplies_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @staticmethod
    def host() -> Machine:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        best = "avx512" if features.get("avx512f") else "avx2" if features.get("avx2") else "neon"
        if (isa := os.environ.get(VARIABLE, best)) not in VECTORS:
            raise BadInput(f"{VARIABLE}={isa} is not known. {suggest(isa, VECTORS)}")
        if (isa, best) == ("avx2", "avx512"):
            return Machine(llvm.get_process_triple(), "haswell", "", isa)
        # LLVM splits vectors that are wider than the processor's, so any of them runs anywhere.
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), isa)
