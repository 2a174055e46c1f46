"""Blocks whose activations are computed again in the backward pass, and so are not kept until then.

A block runs on the tape as it is written, and only then are its outputs cut off and given our gradient. So a loss that
it adds, or a tensor that it hands on in another way, keeps its usual gradient.
"""

import fnmatch
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.compilation.rewrites.base import after, with_gradient
from trainer.errors import BadInput, suggest
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.kernels import bridge


def blocks_of(model: keras.Model, asked: bool | tuple[str, ...]) -> list[keras.Layer]:
    """The outermost layers that match a pattern, or else that hold other layers and are one of several of a class."""
    layers = keras_private.layers_of(model)[1:]
    if isinstance(asked, tuple):
        names = [layer.name for layer in layers]
        for pattern in (pattern for pattern in asked if not fnmatch.filter(names, pattern)):
            raise BadInput(f"compile.recompute: no layer matches {pattern}. {suggest(pattern, names)}")
        found = [layer for layer in layers if any(fnmatch.fnmatchcase(layer.name, pattern) for pattern in asked)]
    else:
        counts = Counter(map(type, layers))
        found = [layer for layer in layers if counts[type(layer)] > 1 and keras_private.layers_of(layer)[1:]] * asked
    inner = {id(one) for layer in found for one in keras_private.layers_of(layer)[1:]}
    return [layer for layer in found if id(layer) not in inner]


@contextmanager
def applied(blocks: list[keras.Layer], in_xla: bool, recomputed: set[str]) -> Iterator[None]:
    """The names of the blocks whose backward pass really was ours are added to `recomputed`."""
    # Asked for here, since in a replica's thread Keras would make another, in the midst of the trace.
    seed = keras_private.global_seed_state()
    with ExitStack() as stack:
        for layer in blocks:
            ours = functools.partial(_call, layer, layer.call, seed, in_xla, recomputed)
            stack.enter_context(patched(layer, call=ours))
        yield


def _call(
    layer: keras.Layer,
    call: Callable,
    seed: keras.Variable,
    in_xla: bool,
    recomputed: set[str],
    /,
    *given: Nest,
    **named: Nest,
) -> Nest:
    if tf.executing_eagerly():
        return call(*given, **named)
    graph, arguments, scopes = tf.compat.v1.get_default_graph(), (given, named), keras_private.call_scopes()
    tensors = list({id(one): one for one in tf.nest.flatten(arguments) if isinstance(one, tf.Tensor)}.values())
    weights = [one for one in layer.variables if one.trainable]  # which a frozen block with LoRA inside does not list
    # Seeds and moving statistics as they are now. The second pass reads these, and what it writes is dropped.
    others = [*(one for one in layer.variables if not one.trainable), seed]
    state = [tf.convert_to_tensor(keras_private.uncast(one)) for one in others]
    mark = len(graph.get_operations())
    outputs = call(*given, **named)
    results, new_ops = list(filter(_is_float, tf.nest.flatten(outputs))), graph.get_operations()[mark:]
    if not results or _reaches_outside(new_ops, tensors, [*weights, *others, *layer.metrics_variables]):
        return outputs
    floats = list(filter(_is_float, tensors))

    def again(*inputs: tf.Tensor, state: list[tf.Tensor] = state) -> list[tf.Tensor]:
        given, named = _with_replaced(arguments, floats, inputs[: len(floats)])
        values = zip([*weights, *others], [*inputs[len(floats) :], *state], strict=True)
        with scopes(), keras.StatelessScope(list(values), initialize_variables=False):
            return list(filter(_is_float, tf.nest.flatten(call(*given, **named))))

    def backward(*rest: tf.Tensor) -> Nest:
        recomputed.add(layer.name)
        inputs, grads = list(rest[: -len(results)]), list(rest[-len(results) :])
        late = after(grads, [*inputs, *state], in_xla)
        with tf.GradientTape() as tape:
            tape.watch(sources := late[: len(inputs)])
            twins = again(*sources, state=late[len(inputs) :])
        return tape.gradient(twins, sources, grads)

    values = [tf.stop_gradient(one) for one in results]
    cut = with_gradient(lambda *_: (values, ()), backward, again, *floats, *map(keras_private.uncast, weights))
    return _with_replaced(outputs, results, cut)


def _is_float(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _with_replaced(nest: Nest, old: list[tf.Tensor], new: Nest) -> Nest:
    twins = dict(zip(map(id, old), new, strict=True))
    for one in old:
        keras_private.set_mask(twins[id(one)], keras_private.mask_of(one))
    return tf.nest.map_structure(lambda leaf: twins.get(id(leaf), leaf), nest)


def _reaches_outside(ops: list[tf.Operation], arguments: list[tf.Tensor], variables: list[keras.Variable]) -> bool:
    """Whether a block uses a tensor or a variable that is not its own, whose gradient or value we would lose."""
    graph = tf.compat.v1.get_default_graph()
    known = {*map(id, arguments), *(id(graph.capture(keras_private.uncast(one).handle)) for one in variables)}
    # A kernel may skip back to where its input was made, and no gradient goes that way.
    own, ops = set(ops), [op for op in ops if not op.type.startswith((bridge.OP_PREFIX, "StopGradient"))]
    return any(
        one.dtype == tf.resource
        or (_is_float(one) and one.op not in own and one.op.type not in ("Const", "Placeholder"))
        for op in ops
        for one in op.inputs
        if id(one) not in known
    )
