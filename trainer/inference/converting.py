"""ONNX and LiteRT files that their own runtimes can run. Keras's exporters alone write some that they cannot."""

import importlib
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.errors import BadInput, first_line
from trainer.internals import keras_private
from trainer.internals.patching import patched

LONGEST_UNROLLED = 512  # steps of a recurrent layer
FLEX_OP = re.compile(rb"\0\0\0Flex[A-Z]\w+\0")  # as the file names an op that it leaves to TensorFlow


@contextmanager
def _converting(format: str, model: keras.Model, inputs: Nest) -> Iterator[Any]:
    """Gives the model as a function. It is traced first, so that an error in its own code keeps its traceback."""
    serve = tf.function(lambda x: model(x, training=False))
    serve.get_concrete_function(inputs)
    try:
        yield serve
    except ImportError, OSError, MemoryError:
        raise
    except Exception as error:  # each stage of a converter has errors of its own
        raise BadInput(
            f"{format} cannot express this model: {first_line(error).rstrip('.')}. "
            "Leave --format out, to get a SavedModel."
        ) from error


def to_onnx(model: keras.Model, inputs: Nest, path: Path) -> None:
    tf2onnx, onnx = importlib.import_module("tf2onnx"), importlib.import_module("onnx")
    # It logs an op that it lacks, and goes on. The checker below names that op.
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with _converting("ONNX", model, inputs) as serve:
        proto, _ = tf2onnx.convert.from_function(serve, [inputs], custom_op_handlers={"Erfc": (_erfc, [])})
        # Tensors that layers hold, such as Normalization's mean, have become inputs for the caller to feed.
        held = {inner.name: outer for outer, inner in serve.get_concrete_function(inputs).graph.captures}
        nodes = b"".join(node.SerializeToString() for node in proto.graph.node)
        for one in [one for one in proto.graph.input if one.name in held]:
            proto.graph.input.remove(one)
            if one.name.encode() in nodes:  # the runtime warns of any that is unused
                proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(held[one.name]), one.name))
        onnx.checker.check_model(proto)
    path.write_bytes(proto.SerializeToString())


def _erfc(graph: Any, node: Any, name: str, _arguments: list) -> None:
    """GELU is traced with it, and ONNX has only Erf."""
    one = graph.make_const(f"{name}/one", np.float32(1))
    one = graph.make_node("Cast", one.output, {"to": graph.get_dtype(node.input[0])})
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", node.input).output[0]])


def to_litert(model: keras.Model, inputs: Nest, path: Path) -> None:
    shapes = [spec.shape[1:] for spec in keras.tree.flatten(inputs)]
    is_short = all(shape.is_fully_defined() and max(shape, default=0) <= LONGEST_UNROLLED for shape in shapes)
    draft = path.with_suffix(".tflite")  # Keras takes no other name
    with ExitStack() as stack:
        # LiteRT has no ops for a loop over batches of any size.
        for layer in keras_private.layers_of(model) if is_short else ():
            if isinstance(layer, keras.layers.RNN):
                stack.enter_context(patched(layer, unroll=True))
        stack.enter_context(_converting("LiteRT", model, inputs))
        model.export(draft, "litert", verbose=False, input_signature=[inputs])
    draft.replace(path)
    if FLEX_OP.search(path.read_bytes()):
        print("note     The model has ops that LiteRT lacks, so it runs only with the Flex delegate.", file=sys.stderr)
