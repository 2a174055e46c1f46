"""Each device's copy of the state, and the sums between devices.

The user's model is never rebuilt. While a replica's work is traced, the model's variables stand for that replica's
copies, and no strategy is in scope, so Keras computes exactly what it would on one device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.devices import Devices, short_name
from trainer.engine.state import State
from trainer.internals import keras_private

# Replicas' seeds differ by multiples of this. It is above any seed that Keras makes, so the remainder is the first
# replica's seed, and it is no multiple of the modulus by which Keras folds a seed into 32 bits.
SEED_STRIDE = 2**40 + 1_000_003


class OneReplica:
    """The model's own variables are the only copy, so there is nothing to move."""

    def __init__(self, devices: Devices, state: State) -> None:
        self.devices, self.state = devices, state
        self.count = devices.replicas
        self.local = range(len(devices.names))
        self._copies: dict[int, Sequence[tf.Variable]] = {}  # for each local replica, by the variable's id
        self._variables: list[keras.Variable] = []  # that have copies

    @contextmanager
    def on(self, replica: int) -> Iterator[None]:
        pairs = [(variable, self._copies[id(variable)][replica]) for variable in self._variables]
        substituted = keras_private.substituted(pairs, self.state.optimizers) if pairs else nullcontext()
        with tf.device(self.devices.names[replica]), substituted:
            yield

    def each(self, work: Callable, *per_replica: Sequence[Nest]) -> list[Nest]:
        """`work(replica, ...)` for each local replica, on its device and its variables."""
        results = []
        for replica in self.local:
            with self.on(replica):
                results.append(work(replica, *(values[replica] for values in per_replica)))
        return results

    def each_in_lockstep(self, work: Callable, *per_replica: Sequence[Nest]) -> list[Nest]:
        """As `each`, for work that talks to the other replicas on its way."""
        return self.each(work, *per_replica)

    def sum(self, per_replica: list[Nest]) -> list[Nest]:
        return per_replica

    def push(self) -> None:
        """Bring the replicas up to date with the model."""

    def pull(self) -> None:
        """Bring the model up to date with the replicas."""

    def pull_metrics(self) -> None:
        """The part of `pull` that a log line needs."""

    def copies(self, variable: keras.Variable) -> Sequence[tf.Variable]:
        """Each local replica's."""
        return self._copies.get(id(variable)) or [variable.value if isinstance(variable, keras.Variable) else variable]

    def read(self, variable: keras.Variable) -> tf.Variable:
        """The first local replica's copy."""
        return self.copies(variable)[0]


class MovedReplica(OneReplica):
    """Has copies of the variables that are not on its device, since XLA reads those of one device only.

    An optimizer's counters and the metrics are made on GPU:0, wherever the model is.
    """

    def __init__(self, devices: Devices, state: State, strays: list[keras.Variable]) -> None:
        super().__init__(devices, state)
        self._variables = strays
        with tf.device(devices.names[0]):
            self._copies = {id(one): [tf.Variable(one.value, one.value.trainable, name=one.name)] for one in strays}

    def push(self) -> None:
        for variable in self._variables:
            self.read(variable).assign(variable.value)

    def pull(self) -> None:
        for variable in self._variables:
            variable.assign(self.read(variable))

    def pull_metrics(self) -> None:
        for variable in (one for one in self.state.metrics if id(one) in self._copies):
            variable.assign(self.read(variable))


class Mirrors(OneReplica):
    """A copy of every variable on each replica, which `push` and `pull` keep in step with the user's model."""

    def __init__(self, devices: Devices, state: State) -> None:
        super().__init__(devices, state)
        self.strategy = devices.strategy
        self._variables = state.variables()
        self._metrics = {id(variable) for variable in state.metrics}
        # A model built under the user's strategy has mirrors already.
        self._adopted = [one for one in self._variables if not isinstance(one.value, tf.distribute.DistributedValues)]
        self._mirror = {id(variable): variable.value for variable in self._variables}
        with self.strategy.scope():
            self._mirror |= devices.watched(lambda: {id(one): self._mirrored(one) for one in self._adopted})
        self._copies = {key: self.strategy.experimental_local_results(one) for key, one in self._mirror.items()}
        self._pull_metrics = tf.function(self._sum_metrics, autograph=False)
        # Mirroring gave every worker the chief's values.
        self.pull()
        self.push()

    def _mirrored(self, variable: keras.Variable) -> tf.Variable:
        value = variable.value
        return tf.Variable(
            value.read_value() * 0 if id(variable) in self._metrics else value.read_value(),
            trainable=value.trainable,
            name=variable.name,
            aggregation=value.aggregation,
            synchronization=value.synchronization,
        )

    def each_in_lockstep(self, work: Callable, *per_replica: Sequence[Nest]) -> list[Nest]:
        results: dict[int, Any] = {}

        def on_replica() -> None:
            replica = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
            replica %= len(self.local)
            results[replica] = work(replica, *(values[replica] for values in per_replica))

        pairs = [(variable, self._mirror[id(variable)]) for variable in self._variables]

        def run() -> list[Nest]:
            with self.strategy.scope(), keras_private.substituted(pairs, self.state.optimizers):
                self.strategy.run(on_replica)
            return [results[replica] for replica in self.local]

        return self.devices.watched(run, per_replica)

    def sum(self, per_replica: list[Nest]) -> list[Nest]:
        return self.devices.all_reduce(per_replica)

    def push(self) -> None:
        for variable in self._adopted:
            for replica, copy in enumerate(self._copies[id(variable)], self.devices.first_replica):
                value = variable.value.read_value()
                # Metrics are summed over the replicas, so only one may hold what was counted so far.
                copy.assign(tf.zeros_like(value) if replica and id(variable) in self._metrics else value)
        self._separate_seeds()

    def _separate_seeds(self) -> None:
        for variable in filter(keras_private.is_seed, self._variables):
            first = self._seed_of_first_replica(variable)
            for replica, copy in enumerate(self._copies[id(variable)], self.devices.first_replica):
                copy.assign(first + [replica * SEED_STRIDE, 0])  # noqa: RUF005

    def _seed_of_first_replica(self, variable: keras.Variable) -> tf.Tensor:
        return self.read(variable).read_value() % SEED_STRIDE

    def pull(self) -> None:
        self.pull_metrics()
        for variable in self._adopted:
            if keras_private.is_seed(variable):
                variable.assign(self._seed_of_first_replica(variable))
            elif id(variable) not in self._metrics:
                variable.assign(self.read(variable))

    def pull_metrics(self) -> None:
        self._pull_metrics()

    def _sum_metrics(self) -> None:
        metrics = [variable for variable in self._adopted if id(variable) in self._metrics]
        if not metrics:
            return
        packed = self.each(
            lambda _: tf.concat([tf.cast(tf.reshape(variable, [-1]), tf.float64) for variable in metrics], 0)
        )
        totals = tf.split(self.sum(packed)[0], [variable.shape.num_elements() for variable in metrics])
        for variable, total in zip(metrics, totals, strict=True):
            variable.assign(tf.cast(tf.reshape(total, variable.shape), variable.dtype))


def weight_devices(model: keras.Model) -> set[str]:
    return {short_name(weight.value.device) for weight in model.weights}


def replicate(devices: Devices, state: State) -> OneReplica:
    if devices.strategy:
        return Mirrors(devices, state)
    strays = [one for one in state.variables() if short_name(one.value.device) != devices.names[0]]
    # A model that is spread over devices, such as one with a large table on the host, is so on purpose.
    if not strays or len(weight_devices(state.model)) > 1:
        return OneReplica(devices, state)
    return MovedReplica(devices, state, strays)
