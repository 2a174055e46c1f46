"""An optimizer by one op a weight gives what Keras's formula does, and any other runs as it is written."""

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, AdamW, RMSprop
from support import *

from trainer.compilation.operations import walk
from trainer.compilation.plan import Plan


class Halved(Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


OPTIMIZERS = {
    "adam": (lambda: Adam(0.01, beta_1=0.7, beta_2=0.95, epsilon=0.01, global_clipnorm=0.1, use_ema=True), True),
    "adamw": (lambda: AdamW(keras.optimizers.schedules.CosineDecay(0.01, 12), weight_decay=0.5), True),
    "amsgrad": (lambda: Adam(0.01, beta_2=0.5, amsgrad=True), False),
    "beta that float32 rounds": (lambda: Adam(0.01, beta_2=0.99999), False),
    "subclass": (lambda: Halved(0.01), False),
    "nadam": (lambda: keras.optimizers.Nadam(0.01), False),
}


@pytest.mark.parametrize(("optimizer", "is_fused"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_only_keras_s_own_adam_is_fused_and_all_train_as_in_keras(optimizer, is_fused):
    data = dict(zip("xy", classes(), strict=True), batch_size=8, epochs=3)
    for mode in (GRAPH, XLA):
        assert_like_keras(lambda: classifier(optimizer=optimizer()), lambda: data, mode, 2e-6)
    _, ready = prepared(classifier(optimizer=optimizer()))
    graph = ready.session.program(Plan(), ready.feed).over_arrays.trace(*ready.feed.rehearsal(1)).graph
    assert [found.op.type for found in walk(graph)].count("ResourceApplyAdam") == 4 * is_fused


ON_KERNELS = {
    "rmsprop": (lambda: RMSprop(0.01, rho=0.7, epsilon=0.01, weight_decay=0.5, clipnorm=0.1), "TrainerRmsprop"),
    "momentum": (lambda: SGD(keras.optimizers.schedules.CosineDecay(0.1, 12), 0.8, use_ema=True), "TrainerMomentum"),
    "nesterov": (lambda: SGD(0.1, 0.8, nesterov=True, weight_decay=0.5), "TrainerMomentum"),
    "adam with a whole epsilon": (lambda: Adam(0.1, epsilon=1), "TrainerAdam"),
    "centered": (lambda: RMSprop(0.01, epsilon=0.01, centered=True), None),
    "rmsprop with momentum": (lambda: RMSprop(0.01, epsilon=0.01, momentum=0.5), None),
    "plain sgd": (lambda: SGD(0.1), None),
}


@pytest.mark.parametrize(("optimizer", "kernel"), ON_KERNELS.values(), ids=ON_KERNELS)
def test_kernels_update_as_keras_does(optimizer, kernel):
    data = dict(zip("xy", classes(), strict=True), batch_size=8, epochs=3)
    on_kernels = [*GRAPH, "compile.kernels=true"]
    assert_like_keras(lambda: classifier(optimizer=optimizer()), lambda: data, on_kernels, 2e-6)
    _, ready = prepared(classifier(optimizer=optimizer()))
    program = ready.session.program(Plan(kernels=True, rewrites=("flat_dense",)), ready.feed)
    kinds = [found.op.type for found in walk(program.over_arrays.trace(*ready.feed.rehearsal(1)).graph)]
    updates = [kind for kind in kinds if kind in ("TrainerRmsprop", "TrainerMomentum", "TrainerAdam")]
    assert updates == [kernel] * 4 * bool(kernel)


@both_modes
def test_two_steps_by_hand(mode):
    model, weight, mean, square = line(Adam(0.1, beta_1=0.5, beta_2=0.75, epsilon=0.25)), 0.0, 0.0, 0.0
    fit(model, column(1), column(2), epochs=2, overrides=mode)
    for step in (1, 2):
        gradient = 2 * (weight - 2)
        mean, square = 0.5 * mean + 0.5 * gradient, 0.75 * square + 0.25 * gradient**2
        weight -= 0.1 * np.sqrt(1 - 0.75**step) / (1 - 0.5**step) * mean / (np.sqrt(square) + 0.25)
    assert slope(model) == pytest.approx(weight, rel=1e-6)
