"""Once a step's gradients are taken, many of its ops only hand a tensor on. Their readers can go to the source.

Grappler does most of this, but a step that runs on one thread never meets it.
"""

import tensorflow as tf

from trainer.compilation.rewrites.on_kernels.activation import Fusable
from trainer.compilation.rewrites.on_kernels.origins import origin_of
from trainer.internals import tf_private
from trainer.kernels.static_shapes import before_reshaping


def skip_fused_results(graph: tf.Graph) -> None:
    """So that a result which was fused away is not computed for its shape, or for the op that ties it to a gradient."""
    ops = graph.get_operations()
    for op in ops:
        origin = origin_of(op.inputs[0], Fusable) if op.type == "Shape" else None
        if origin and tf.is_symbolic_tensor(origin.x) and origin.x.graph is graph:
            tf_private.reroute(op, 0, origin.x)
    for op in ops:
        if op.type == "IdentityN" and not op.control_inputs:
            for result, source in zip(op.outputs, list(op.inputs), strict=True):
                replace(result, source)


def skip_reshaping(graph: tf.Graph) -> None:
    """Grappler would no longer know the shapes of our kernels' results."""
    for result in (result for op in graph.get_operations() for result in op.outputs):
        if (source := before_reshaping(result)) is not result and source.shape == result.shape:
            replace(result, source)


def replace(tensor: tf.Tensor, source: tf.Tensor) -> None:
    for reader in tensor.consumers():
        for place in [place for place, one in enumerate(reader.inputs) if one is tensor]:
            tf_private.reroute(reader, place, source)
