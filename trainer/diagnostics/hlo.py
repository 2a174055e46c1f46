"""What XLA made of a function: its fusions, arithmetic and memory."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from trainer.aliases import Record
from trainer.internals import tf_private


def analyse(compiler_ir: Callable[..., Any]) -> Record:
    """`compiler_ir` is what `experimental_get_compiler_ir` returns."""
    proto = tf_private.HloProto.FromString(compiler_ir(stage="optimized_hlo_proto_serialized"))
    module = proto.hlo_module
    computations = {computation.id: computation for computation in module.computations}
    fusions = [one for computation in module.computations for one in computation.instructions if one.opcode == "fusion"]
    fused = [computations[one.called_computation_ids[0]].instructions for one in fusions]
    sizes = [sum(one.opcode not in ("parameter", "constant") for one in body) for body in fused]
    allocations = proto.buffer_assignment.buffer_allocations
    return {
        "fusions": len(fusions),
        "fused_instructions": sum(sizes),
        "largest_fusions": dict(
            Counter({one.name: size for one, size in zip(fusions, sizes, strict=True)}).most_common(3)
        ),
        "flops": _flops(computations, module.entry_computation_id),
        "argument_bytes": sum(one.size for one in allocations if one.is_entry_computation_parameter),
        "working_bytes": sum(one.size for one in allocations if not one.is_entry_computation_parameter),
    }


def _flops(computations: dict[int, Any], number: int) -> int:
    """Of matrix products and convolutions. A loop of unknown length counts once."""
    instructions = {one.id: one for one in computations[number].instructions}
    total = 0
    for one in instructions.values():
        outputs = math.prod(one.shape.dimensions)
        if one.opcode == "dot":
            left = instructions[one.operand_ids[0]].shape.dimensions
            total += (
                2 * outputs * math.prod(left[axis] for axis in one.dot_dimension_numbers.lhs_contracting_dimensions)
            )
        elif one.opcode == "convolution":
            kernel = instructions[one.operand_ids[1]].shape.dimensions
            filters = kernel[one.convolution_dimension_numbers.kernel_output_feature_dimension]
            total += 2 * outputs * math.prod(kernel) // filters
        trips = re.search(rb'"known_trip_count":\{"n":"(\d+)"', one.backend_config)
        total += sum(_flops(computations, called) for called in one.called_computation_ids) * int(
            trips[1] if trips else 1
        )
    return total
