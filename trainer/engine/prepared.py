"""A model and its data on their devices, ready for a plan."""

import functools
from dataclasses import dataclass

import keras
import tensorflow as tf

from trainer.aliases import Batch, Nest
from trainer.compilation import rewrites
from trainer.compilation.legality import Situation
from trainer.compilation.plan import Savings
from trainer.compilation.rewrites.base import has_steady_shapes
from trainer.compilation.savings import recompute
from trainer.compilation.space import PlanSpace
from trainer.config.schema import Compile, Config
from trainer.data.batches import leaves_of
from trainer.devices import cudnn
from trainer.engine import flops, micro_batches
from trainer.engine.evaluation import Validation
from trainer.engine.progress import RunLength
from trainer.engine.replicas import weight_devices
from trainer.engine.session import Session
from trainer.engine.step import synchronised_layers
from trainer.feeds import ArrayFeed, Feed
from trainer.internals import keras_private, tf_private

STEPS_IN_AN_UNKNOWN_EPOCH = 200


@dataclass
class Prepared:
    """All that the loop trains. Nothing is read, built or traced until the session is asked for."""

    config: Config
    model: keras.Model
    feed: Feed
    validation: Validation | None
    length: RunLength
    seed: int = 0
    first_epoch: int = 0

    @functools.cached_property
    def session(self) -> Session:
        return Session.of(self.model, self.feed, self.config)

    def forget_session(self) -> None:
        for name in ("session", "situation"):
            vars(self).pop(name, None)

    @property
    def flops_per_example(self) -> float:
        return flops.PASSES_PER_STEP * self.session.probe.flops.total() / self.session.probed_rows

    def plans(self, config: Compile, savings: Savings | None = None) -> PlanSpace:
        """By default, with the savings that the config pins."""
        return PlanSpace(config, self.session.model, self.situation, savings or Savings.of(vars(config)))

    @functools.cached_property
    def situation(self) -> Situation:
        session, feed = self.session, self.feed
        model, devices, state = session.model, session.devices, session.state
        layers, specs = keras_private.layers_of(model), leaves_of(feed.spec)
        without_xla = (one.name for one in layers if not (one.supports_jit or isinstance(one, keras.layers.RNN)))
        has_cudnn_layers = devices.kind == "GPU" and bool(cudnn.layers_of(model))
        planned = self.length.planned_steps(feed.steps, self.first_epoch)
        counts = session.probe.flops
        dense = all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in specs)
        own_share = feed.batch_rows / devices.replicas / session.probed_rows
        return Situation(
            device=devices.kind,
            replicas=devices.replicas,
            accumulation=session.accumulation,
            own_step=state.own_step,
            scales_loss=state.scales_loss,
            spread=not devices.strategy and len(weight_devices(model)) > 1,
            synchronized_layer=next((layer.name for layer in synchronised_layers(model)), None),
            layer_without_xla=next(without_xla, None),
            hazards=session.probe.hazards,
            deterministic=tf_private.determinism_enabled(),
            recurrent=any(isinstance(layer, keras.layers.RNN) for layer in layers),
            has_cudnn_layers=has_cudnn_layers,
            cudnn_refusal=self._cudnn_refusal() if has_cudnn_layers else None,
            prefers_xla=bool(model.jit_compile),
            weights=len(model.trainable_weights),
            flops_per_step=self.flops_per_example * feed.batch_rows,
            forward_bytes=int(session.probe.forward_bytes * own_share),
            logits_bytes=int(session.probe.logits_bytes * own_share),
            micro_batch_obstacle=functools.cache(lambda: micro_batches.obstacle(state, dense)),
            attends=any(map(rewrites.attends, layers)),
            has_blocks=bool(recompute.blocks_of(model, True)),
            convolves=session.probe.convolves,
            convolution_share=sum(counts[op] for op in counts if "Conv" in op) / max(counts.total(), 1),
            resident=isinstance(feed, ArrayFeed),
            dense=dense,
            static_shapes=all(spec.shape.is_fully_defined() for spec in specs),
            steady_shapes=has_steady_shapes(feed.spec),
            steps=planned or STEPS_IN_AN_UNKNOWN_EPOCH * (self.length.epochs or 1),
            later_compiles=feed.has_short_batch + bool(self.validation) / 2,  # evaluation has no backward pass
        )

    def _cudnn_refusal(self) -> str | None:
        def inputs_of(batch: Batch) -> Nest:
            return keras.utils.unpack_x_y_sample_weight(batch)[0]

        model, feeds = (
            self.session.model,
            filter(None, (self.feed, self.validation.early_feed if self.validation else None)),
        )
        faults = (cudnn.unfit_mask(model, inputs_of(feed.spec), map(inputs_of, feed.preview())) for feed in feeds)
        return next(filter(None, self.session.devices.all_gather(next(filter(None, faults), None))), None)
