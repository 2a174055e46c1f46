"""Building a model, its metrics and its optimizer from a batch, without changing what they hold."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import keras

from trainer.aliases import Batch, Nest
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.compilation.rewrites import Target
from trainer.data.batches import first_rows, rows_of
from trainer.devices import Devices, cudnn
from trainer.engine import flops
from trainer.engine.variables import optimizers_of, preserved, recurrent_states
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.models.hooks import has_own

# An eager pass keeps far more than a compiled step, so a whole batch may not fit where training would.
FEW_ROWS = 2


@dataclass
class Built:
    """What building showed of a model."""

    returned: list[str] = field(default_factory=list)  # the names of what its methods return besides its metrics
    takes_any_rows: bool = False  # rather than whole batches alone
    flops_per_example: float = 0.0
    convolves: bool = False
    convolution_share: float = 0.0  # of its FLOPs


def build(model: keras.Model, sample: Batch, devices: Devices, eager: bool) -> Built:
    with model.distribute_strategy.scope(), cudnn.generic_loops(model):
        if has_own(model, "train_step"):
            built = _build_own_step(model, sample, eager)
        else:
            built = _build_on_few_rows(model, sample, devices)
            _build_optimizer(model)
        model.reset_metrics()
    return built


def _is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in keras_private.layers_of(model))


def _build_on_few_rows(model: keras.Model, sample: Batch, devices: Devices) -> Built:
    # Weights may be sized by the batch, so they are made for a whole one. On a CPU, running it is the quicker way.
    shaped = _is_built(model)
    if not shaped and devices.kind != "CPU":
        # Whatever goes wrong here or on a few rows, the whole batch is tried, and raises it again if it is a fault.
        with suppress(Exception), _leaving_no_trace(model):
            for training in (False, True):
                keras_private.build_symbolically(model, keras.utils.unpack_x_y_sample_weight(sample)[0], training)
            shaped = True
    if shaped and not recurrent_states(model):
        with suppress(Exception):
            return _run_eagerly(model, first_rows(sample, FEW_ROWS), takes_any_rows=True)
    return _run_eagerly(model, first_rows(sample, -(-rows_of(sample) // len(devices.names))), takes_any_rows=False)


def _run_eagerly(model: keras.Model, batch: Batch, takes_any_rows: bool) -> Built:
    """That is where a misfit of model and data gives the clearest error."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    with _leaving_no_trace(model):
        with flops.counted() as counts:
            y_pred = keras_private.call_model(model, x, training=False)
        if not _is_built(model):
            with _leaving_no_trace(model):
                keras_private.call_model(model, x, training=True)
        keras_private.compute_loss(model, x, y, y_pred, weights, training=False)
        returned = model.compute_metrics(x, y, y_pred, sample_weight=weights)
    return Built(
        returned=[key for key in returned or {} if key not in model.get_metrics_result()],
        takes_any_rows=takes_any_rows,
        flops_per_example=flops.PASSES_PER_STEP * counts.total() / int(rows_of(x)),
        convolves=any("Conv" in op for op in counts),
        convolution_share=sum(counts[op] for op in counts if "Conv" in op) / max(counts.total(), 1),
    )


def _build_optimizer(model: keras.Model) -> None:
    if model.optimizer is None:
        raise BadInput("The model has no optimizer. Pass one to model.compile().")
    if not model.optimizer.built:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_variables)


def _build_own_step(model: keras.Model, sample: Batch, eager: bool) -> Built:
    """Only the step knows which optimizers and metrics it uses. Tracing it builds them, and runs nothing."""

    def step(batch: Batch) -> Nest:
        return model.distribute_strategy.run(model.train_step, args=(batch,))

    if eager:
        # A step that cannot be traced is run for real, with optimizers that only build.
        with ExitStack() as stack:
            stack.enter_context(_leaving_no_trace(model))
            for optimizer in optimizers_of(model):
                stack.enter_context(patched(optimizer, apply=functools.partial(_only_build, optimizer)))
            logs = step(sample)
    else:
        logs = Compiler(model, Plan(), Target("CPU")).entry(step).trace(sample).structured_outputs
    convolves = any("Conv" in type(layer).__name__ for layer in keras_private.layers_of(model))
    return Built(list(logs or {}), takes_any_rows=not recurrent_states(model), convolves=convolves)


def _only_build(optimizer: keras.Optimizer, gradients: Nest, trainable_variables: Nest = None) -> None:
    if not optimizer.built:
        optimizer.build(list(trainable_variables))


@contextmanager
def _leaving_no_trace(model: keras.Model) -> Iterator[None]:
    unbuilt = [layer for layer in keras_private.layers_of(model) if not layer.built]
    frozen = {id(weight) for layer in keras_private.layers_of(model) if not layer.trainable for weight in layer.weights}
    changing = [variable for variable in model.non_trainable_variables if id(variable) not in frozen]
    with preserved([*changing, *recurrent_states(model), keras_private.global_seed_state()]):
        yield
    for layer in unbuilt:
        if getattr(layer, "stateful", False):
            layer.reset_state()
