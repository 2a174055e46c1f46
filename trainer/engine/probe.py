"""One trace of the model as it is written, which builds it, runs nothing, and shows what its step does."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation import blockers, hazards
from trainer.compilation.compiler import Compiler
from trainer.compilation.legality import Hazards
from trainer.compilation.operations import READS, walk
from trainer.compilation.plan import Plan
from trainer.data.batches import map_present
from trainer.engine import fingerprint, flops, footprint
from trainer.engine.returned import flattened
from trainer.engine.variables import (
    all_optimizers,
    held_variables,
    optimizers_of,
    preserved,
    recurrent_states,
    silenced,
)
from trainer.errors import BadInput
from trainer.internals import keras_private
from trainer.internals.patching import patched
from trainer.models.hooks import has_own, is_users


@dataclass
class Probe:
    """The forward pass, loss and metrics, or all of a model's own step. An eager run may have no graph."""

    model: keras.Model
    graph: tf.Graph | None = None
    returned: list[str] = field(default_factory=list)  # the names of what its methods return besides its metrics

    @functools.cached_property
    def hazards(self) -> Hazards:
        return hazards.in_graph(self.graph, blockers.layer_names(self.model)) if self.graph else Hazards()

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return self.graph and fingerprint.of_graph(self.graph)

    @functools.cached_property
    def flops(self) -> flops.Counts:
        return flops.in_graph(self.graph) if self.graph else flops.Counts()

    @functools.cached_property
    def forward_bytes(self) -> int:
        return footprint.all_results(self.graph) if self.graph else 0

    @functools.cached_property
    def logits_bytes(self) -> int:
        ops = self.graph.get_operations() if self.graph else []
        losses = [op for op in ops if op.type == "SparseSoftmaxCrossEntropyWithLogits"]
        return max((footprint.size_of(op.inputs[0]) for op in losses), default=0)

    @functools.cached_property
    def convolves(self) -> bool:
        return bool(self.graph) and any("Conv" in found.op.type for found in walk(self.graph))

    def variables(self) -> list[tf.Variable]:
        return variables_in(self.graph) if self.graph else []

    def only_reads(self, variable: keras.Variable) -> bool:
        if self.graph is None or isinstance(variable.value, tf.distribute.DistributedValues):
            return False
        inside = self._captures.get(id(variable.value.handle))
        return inside is None or all(op.type in READS for op in inside.consumers())

    @functools.cached_property
    def _captures(self) -> dict[int, tf.Tensor]:
        assert self.graph
        return {id(outside): inside for outside, inside in self.graph.captures}


def variables_in(graph: tf.Graph) -> list[tf.Variable]:
    """Whoever owns them, in the order in which the graph first touches them."""
    order = {id(handle): place for place, handle in enumerate(graph.external_captures)}
    plain = [one for one in graph.variables if not isinstance(one, tf.distribute.DistributedValues)]
    return sorted(plain, key=lambda variable: order.get(id(variable.handle), len(order)))


def spec_of(batch: Batch) -> Nest:
    return map_present(tf.type_spec_from_value, batch)


def trace(model: keras.Model, spec: Nest, training: bool = True) -> Probe:
    entry = Compiler(model, Plan()).entry(functools.partial(_step, model, training))
    with model.distribute_strategy.scope():
        try:
            graph = entry.graph(spec)
        except ValueError:
            # A variable whose first value is computed in the step needs a `tf.function` to make it. A fault recurs.
            entry.trace(spec)
            graph = entry.graph(spec)
    return Probe(model, graph, list(graph.structured_outputs[0]))


def build(model: keras.Model, sample: Batch, eager: bool, needs_variables: bool) -> Probe:
    """An eager step builds what it uses as it goes, so it is only tried out if the variables are needed before."""
    if not eager:
        probe = trace(model, spec_of(sample))
    elif needs_variables or not all(layer.built for layer in keras_private.layers_of(model)):
        probe = _build_for_eager_steps(model, sample)
    else:
        probe = Probe(model)
    if not has_own(model, "train_step"):
        with model.distribute_strategy.scope():
            _build_optimizer(model)
    return probe


def _step(model: keras.Model, training: bool, batch: Batch) -> tuple[dict[str, Nest], Nest]:
    """What the model's methods return besides its metrics, and the loss or the gradients."""
    method = "train_step" if training else "test_step"
    if has_own(model, method):
        strategy = model.distribute_strategy
        gradients: list[tf.Tensor] = []
        # Keras's own optimizers hold no surprises, and are half the work of a trace.
        with _only_building([one for one in all_optimizers(model) if not is_users(one)], gradients):
            logs = strategy.experimental_local_results(strategy.run(getattr(model, method), args=(batch,)))[0]
        return flattened(logs or {}), [one for one in gradients if one.graph is tf.compat.v1.get_default_graph()]
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    y_pred = keras_private.call_model(model, x, training)
    loss = keras_private.compute_loss(model, x, y, y_pred, weights, training)
    logs = flattened(model.compute_metrics(x, y, y_pred, sample_weight=weights) or {})
    metrics = model.get_metrics_result() if has_own(model, "compute_metrics") else logs
    if training and not tf.executing_eagerly():
        with tf.name_scope(hazards.UPDATE_SCOPE):
            _users_part_of_the_update(model)
    return {key: value for key, value in logs.items() if key not in metrics}, loss


def _users_part_of_the_update(model: keras.Model) -> None:
    with tf.init_scope():
        _build_optimizer(model)
    weights, optimizers = model.trainable_weights, optimizers_of(model)
    if weights and any(map(is_users, optimizers)) and not tf.distribute.has_strategy():
        gradients = [tf.zeros(weight.shape, weight.dtype) for weight in weights]
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
    else:
        _users_functions(optimizers, weights)


def _users_functions(optimizers: list[keras.Optimizer], weights: Sequence[keras.Variable]) -> None:
    """The schedules and constraints that an update calls."""
    for optimizer in optimizers:
        getattr(optimizer, "learning_rate", None)
    for weight in weights:
        if getattr(weight, "constraint", None) is not None:
            weight.constraint(weight)


def _build_optimizer(model: keras.Model) -> None:
    if model.optimizer is None:
        raise BadInput("The model has no optimizer. Pass one to model.compile().")
    if not model.optimizer.built:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_variables)


def _build_for_eager_steps(model: keras.Model, sample: Batch) -> Probe:
    with suppress(Exception):
        return trace(model, spec_of(sample))
    # A step that cannot be traced is run for real, with optimizers that only build.
    layers = keras_private.layers_of(model)
    held = [*model.non_trainable_variables, *recurrent_states(model), keras_private.global_seed_state()]
    held += held_variables(layers)
    unbuilt = [layer for layer in layers if not layer.built]
    with model.distribute_strategy.scope(), ExitStack() as stack:
        stack.enter_context(silenced())
        if unbuilt and not has_own(model, "train_step"):
            # Without training, so that the statistics that it makes keep their first values.
            with preserved(held):
                keras_private.call_model(model, keras.utils.unpack_x_y_sample_weight(sample)[0], training=False)
            held += model.non_trainable_variables
        stack.enter_context(preserved(held))
        stack.enter_context(_only_building(all_optimizers(model), []))
        returned, _ = Compiler(model, Plan(run_eagerly=True)).entry(functools.partial(_step, model, True))(sample)
    for layer in unbuilt:
        if getattr(layer, "stateful", False):
            layer.reset_state()
    model.reset_metrics()
    return Probe(model, None, list(returned))


@contextmanager
def _only_building(optimizers: list[keras.Optimizer], gradients: list[tf.Tensor]) -> Iterator[None]:
    """They make no update. The symbolic gradients that they are given are added to the list."""

    def apply(optimizer: keras.Optimizer, grads: Nest, trainable_variables: Nest = None) -> None:
        gradients.extend(one for one in (getattr(grad, "values", grad) for grad in grads) if tf.is_symbolic_tensor(one))
        if not optimizer.built:
            with tf.init_scope(), keras.name_scope(optimizer.name):
                optimizer.build(list(trainable_variables))
        with tf.compat.v1.name_scope(f"{hazards.UPDATE_SCOPE}/"):  # at the top, wherever it is called from
            _users_functions([optimizer], trainable_variables or [])

    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(patched(optimizer, apply=functools.partial(apply, optimizer)))
        yield
