"""Savings of memory leave the result as it is, and `auto` takes those that it needs."""

import re

import hub_models
from support import *

from trainer.compilation import operations, space
from trainer.compilation.plan import Plan, Savings
from trainer.compilation.precision import LEAST_VOCABULARY
from trainer.compilation.rewrites import attention_forms
from trainer.compilation.savings import projection
from trainer.engine import footprint, gradient_sample
from trainer.errors import BadInput
from trainer.tuning import budget, fitting

CHUNKED, KERNELS = ["compile.chunked_loss=true"], [*GRAPH, "compile.kernels=true"]
every_form = pytest.mark.parametrize("mode", [GRAPH, XLA, KERNELS], ids=["graph", "xla", "kernels"])
CLASSES = 37


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(attention_forms, "BLOCK", 4)
    monkeypatch.setattr(projection, "CHUNK_BYTES", 0)
    monkeypatch.setattr(projection, "LEAST_ROWS", 8)


def sequences(rows=10):
    """With padding, which is token 0."""
    random = np.random.default_rng(0)
    ids = random.integers(1, CLASSES, (rows, 7)) * (np.arange(7) < random.integers(2, 8, (rows, 1)))
    return {"x": ids, "y": np.roll(ids, -1, 1), "batch_size": 4, "epochs": 2}


def language_model(loss=None, metrics=("accuracy",), middle=()):
    model = keras.Sequential(
        [keras.Input((7,), dtype="int32"), layers.Embedding(CLASSES, 6, mask_zero=True), *middle, layers.Dense(CLASSES)]
    )
    loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, weighted_metrics=list(metrics))
    return model


def running_ops(model):
    """Of the training step that the model has just run."""
    program = next(one for one in vars(model)["_trainer_session"]._programs.values() if one.step.training)
    return operations.running(program.step.graph), program.compiler


def squared_loss(y, logits):
    """How much a row counts depends on its loss."""
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True) ** 2 / 8


@every_form
@pytest.mark.parametrize("case", ["masked", "weighted", "ignored", "squared", "stream"])
def test_a_chunked_loss_is_keras_s_without_the_whole_logits(small_chunks, mode, case):
    ignoring = {"from_logits": True, "ignore_class": 0}
    loss = {"ignored": keras.losses.SparseCategoricalCrossentropy(**ignoring), "squared": squared_loss}.get(case)

    def arguments():
        given, weights = sequences(), np.random.default_rng(1).random((10, 7), "float32")
        if case in ("stream", "ignored"):  # whose number of rows is not known while tracing
            return {"x": tf.data.Dataset.from_tensor_slices((given["x"], given["y"], weights)).batch(4), "epochs": 2}
        return given | {"sample_weight": weights if case == "weighted" else None, "validation_split": 0.2}

    model, _ = assert_like_keras(lambda: language_model(loss), arguments, [*mode, *CHUNKED])
    ops, compiler = running_ops(model)
    assert compiler.chunked_logits and not any(logits.op in ops for logits in compiler.chunked_logits)
    passes = [op for op in ops if op.type in (*operations.LOOPS, "TrainerHead") and "compile_loss" in op.name]
    assert len(passes) == (2 if case == "squared" else 1)


def tied():
    """Of its products, only that with the table is wide enough to be rounded."""
    table, ids = layers.ReversibleEmbedding(LEAST_VOCABULARY, 8, name="table"), keras.Input((7,), dtype="int32")
    model = keras.Model(ids, table(layers.Dense(8, "tanh")(table(ids)), reverse=True))
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.parametrize("chunks", [CHUNKED, []])
def test_the_looked_up_rows_of_a_tied_table_are_added_to_its_gradient_in_place(chunks):
    model, _ = assert_like_keras(tied, sequences, [*KERNELS, *chunks])
    kinds = {op.type for op in running_ops(model)[0]}
    assert "TensorScatterAdd" in kinds and "UnsortedSegmentSum" not in kinds


def test_bfloat16_products_reach_the_projection_to_a_vocabulary_unless_it_is_kept():
    def table_after(*overrides):
        fit(model := seeded(tied), **sequences(), shuffle=False, overrides=[*KERNELS, *CHUNKED, *overrides])
        return model.get_layer("table").embeddings.numpy()

    exact, lower = table_after(), "compile.precision=bfloat16_products"
    assert 1e-6 < np.abs(table_after(lower) - exact).max() < 1e-3
    np.testing.assert_array_equal(table_after(lower, "compile.keep_float32=[table]"), exact)


def test_a_metric_that_needs_all_logits_keeps_the_loss_whole(capsys):
    def make():
        return language_model(metrics=[keras.metrics.SparseTopKCategoricalAccuracy(3)])

    assert_like_keras(make, sequences, [*GRAPH, *CHUNKED, "run_dir=run"])
    assert not summary("run")["effective"]["chunked_loss"]
    assert summary("run")["tuning"]["notes"] == [fitting.NOT_CHUNKED]


@every_form
def test_a_chunked_loss_does_not_hide_a_label_out_of_range(mode):
    data = sequences()
    data["y"][5, 0] = CLASSES
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 37\)|out of range"):
        fit(language_model(), **data, overrides=[*mode, *CHUNKED])


class Block(layers.Layer):
    """With all that a second pass could get wrong. It takes no `training`, which Keras hands on by itself."""

    def __init__(self, normalised, regularizer, **named):
        super().__init__(**named)
        self.inner = [layers.Dense(8, "tanh", activity_regularizer=regularizer), layers.Dropout(0.3)]
        self.inner += [layers.BatchNormalization(momentum=0.5)] * normalised

    def call(self, x):
        for layer in self.inner:
            x = layer(x)
        return x


def arrays():
    return dict(zip("xy", classes(22), strict=True)) | {"batch_size": 8, "epochs": 2}


def with_blocks(normalised=True, regularizer="l2"):
    blocks = [Block(normalised, regularizer, name=f"block_{number}") for number in range(2)]
    return classifier(*blocks, optimizer=keras.optimizers.SGD(0.1))


@every_form
@pytest.mark.parametrize(("asked", "blocks"), [("true", ["block_0", "block_1"]), ("[*_1]", ["block_1"])])
def test_recomputing_keeps_masks_statistics_and_added_losses(mode, asked, blocks):
    assert_like_keras(with_blocks, arrays, [*mode, f"compile.recompute={asked}", "run_dir=run"])
    assert summary("run")["effective"]["recompute"] == blocks


def test_a_block_that_reads_a_weight_from_outside_is_not_recomputed():
    class Borrowing(layers.Layer):
        def call(self, x):
            return keras.ops.tanh(x @ self.borrowed())

    def make():
        shared, borrowing = layers.Dense(8), Borrowing(name="borrowing")
        borrowing.borrowed = lambda: shared.kernel
        return classifier(shared, borrowing)

    assert_like_keras(make, arrays, [*GRAPH, "compile.recompute=[borrowing]", "run_dir=run"])
    assert summary("run")["effective"]["recompute"] is False
    assert summary("run")["tuning"]["notes"] == [fitting.NOT_RECOMPUTED]


def test_recomputing_works_on_replicas_that_wait_for_each_other():
    def make():
        return classifier(layers.BatchNormalization(synchronized=True), *(Block(False, None) for _ in range(2)))

    plain, recomputed = seeded(make), seeded(make)
    for model, more in ((plain, []), (recomputed, ["compile.recompute=true", "run_dir=run"])):
        fit(model, *classes(16), batch_size=8, overrides=[*GRAPH, *replicas(2), *more])
    assert_same_weights(plain, recomputed)
    assert len(summary("run")["effective"]["recompute"]) == 2


def test_recomputing_in_mixed_precision_changes_nothing():
    plain, recomputed = (seeded(lambda: with_blocks(regularizer=None)) for _ in range(2))
    for model, more in ((plain, []), (recomputed, ["compile.recompute=true"])):
        fit(model, **arrays(), overrides=[*GRAPH, "compile.precision=mixed_bfloat16", *more])
    assert_same_weights(plain, recomputed, 5e-3)


@every_form
@pytest.mark.parametrize("count", [2, 3, 8])
def test_micro_batches_draw_the_masks_of_the_whole_batch(mode, count):
    def make():  # a row of 7 x 6 units does not end on a count of the generator
        return language_model(middle=[layers.Dropout(0.4)])

    assert_like_keras(make, sequences, [*mode, f"compile.micro_batches={count}"])


def test_a_gradient_in_slices_is_sampled_as_if_it_were_whole():
    values, table = (
        np.random.default_rng(0).normal(size=(4, 2, 3)).astype("float32"),
        keras.Variable("zeros", (5, 2, 3)),
    )
    slices, sample = (
        tf.IndexedSlices(tf.constant(values), tf.constant([4, 1, 4, 0]), tf.constant([5, 2, 3])),
        gradient_sample.variable(2),
    )
    gradient_sample.record(sample, tf.zeros([]), [slices, tf.convert_to_tensor(slices)], [table, table])
    assert np.count_nonzero(sample.numpy()[1]) > 20
    np.testing.assert_allclose(*sample.numpy()[1:], rtol=1e-6)


class Centred(layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, 0)


@pytest.mark.parametrize(
    ("middle", "key", "cause"),
    [
        (layers.BatchNormalization, "micro_batches=2", "keeps statistics"),
        (lambda: layers.GaussianNoise(0.001, name="noise"), "micro_batches=2", "layer noise draws"),
        (Centred, "micro_batches=2", "mixes the rows"),
        (Centred, "micro_batches=0", "above 0"),
        (Centred, "recompute=true", "no repeated layer"),
        (Centred, "recompute=[blok]", "no layer matches blok"),
        (Centred, "recompute=3", "true, false or patterns"),
    ],
)
def test_a_saving_that_cannot_apply_is_refused(middle, key, cause):
    with pytest.raises(BadInput, match=cause):
        fit(classifier(middle()), **arrays(), overrides=[*GRAPH, f"compile.{key}"])


class Written(layers.Layer):
    """Attention and a gated feed-forward, as people write them with `keras.ops`."""

    def build(self, shape):
        self.projection, self.gate = (self.add_weight(size) for size in ((6, 4, 3), (12, 12)))

    def call(self, x):
        query = keras.ops.einsum("btd,dhk->bthk", x, self.projection)
        x = keras.ops.dot_product_attention(query, query[:, :, :2], query[:, :, 2:], is_causal=True)
        x = keras.ops.reshape(x, (-1, 7, 12))
        return keras.ops.silu(keras.ops.matmul(x, self.gate)) * keras.ops.gelu(x)


@pytest.mark.filterwarnings("ignore:Layer 'written")
@pytest.mark.parametrize("mode", [KERNELS, [*XLA, "compile.blockwise_attention=true"]], ids=["kernels", "blockwise"])
def test_rewrites_reach_calls_of_keras_ops(small_chunks, mode):
    model, _ = assert_like_keras(lambda: language_model(middle=[Written(name="written")]), sequences, mode)
    ops, compiler = running_ops(model)
    assert compiler.rewritten["keras_ops"] == {"written"}
    assert not [op for op in ops if op.type in ("Softmax", *["Einsum", "Tanh"] * (mode is KERNELS))]


class Attending(layers.Layer):
    def __init__(self, scores=False):
        super().__init__()
        self.attention, self.scores = layers.MultiHeadAttention(2, 3), scores

    def call(self, x):
        return self.attention(x, x, return_attention_scores=True)[0] if self.scores else self.attention(x, x)


@pytest.mark.filterwarnings("ignore:Layer 'attending")
@pytest.mark.parametrize(
    ("block", "scores", "expected"), [(4, False, True), (7, False, False), (4, True, False)], ids=str
)
def test_a_run_names_blockwise_attention_only_if_its_step_has_the_loop(monkeypatch, capsys, block, scores, expected):
    monkeypatch.setattr(attention_forms, "BLOCK", block)
    model = language_model(middle=[Attending(scores)])
    fit(model, **sequences(4), verbose=1, overrides=[*GRAPH, "compile.blockwise_attention=true", "run_dir=run"])
    [header] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("plan ")]
    assert any(op.type in operations.LOOPS for op in running_ops(model)[0]) == expected
    assert summary("run")["effective"]["blockwise_attention"] == ("blockwise" in header) == expected
    assert summary("run")["tuning"]["notes"] == [fitting.NOT_BLOCKWISE] * (not expected)


def test_the_summary_goes_by_the_step_that_ran_and_not_by_its_plan(monkeypatch):
    monkeypatch.setattr(fitting, "UNUSED", {})
    model = language_model(metrics=[keras.metrics.SparseTopKCategoricalAccuracy(3)])
    fit(model, **sequences(4), overrides=[*GRAPH, *CHUNKED, "compile.blockwise_attention=true", "run_dir=run"])
    planned, ran = summary("run")["tuning"]["plan"]["savings"], summary("run")["effective"]
    assert [ran[name] for name in planned] == [False, False]


def test_a_subclass_is_rewritten_unless_it_changes_what_the_method_uses():
    class Named(layers.Dense):
        def get_config(self):
            return super().get_config() | {"more": 1}

    class Doubled(layers.Dense):
        kernel = property(lambda layer: 2 * layer._kernel)

    model, _ = assert_like_keras(
        lambda: classifier(Named(5, name="named"), Doubled(4, name="doubled")), arrays, KERNELS
    )
    assert running_ops(model)[1].rewritten["flat_dense"] & {"named", "doubled"} == {"named"}


def test_layers_that_only_resemble_what_is_rewritten_train_as_they_are():
    class Unbuilt(layers.MultiHeadAttention):
        def build(self, query_shape):
            pass

        def call(self, query):
            return query

        def compute_output_shape(self, query_shape):
            return query_shape

        def compute_output_spec(self, query):
            return keras.KerasTensor(query.shape)

    class Nearest(layers.Layer):
        def call(self, x):
            return keras.ops.argmax(keras.ops.matmul(x, keras.ops.eye(8)), -1)

    def make():
        inputs = keras.Input((6,))
        x = Unbuilt(1, 2)(layers.Dense(8)(inputs))
        model = keras.Model(inputs, layers.Dense(3, "softmax")(x + layers.Embedding(8, 8)(Nearest()(x))))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    assert_like_keras(make, arrays, KERNELS)


def test_frozen_kernels_get_no_gradient():
    def make():
        model = classifier(layers.Dense(16, lora_rank=2), layers.Dense(5, trainable=False))
        model.layers[0].trainable = model.layers[-1].trainable = False
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    ops, _ = running_ops(assert_like_keras(make, arrays, KERNELS)[0])
    assert not [op for op in ops if op.type == "TrainerFilterGradient" or (6, 16) in [one.shape for one in op.outputs]]


def test_a_footprint_frees_each_result_after_its_last_reader():
    @tf.function(input_signature=[tf.TensorSpec([1000])])
    def chain(x):
        kept = tf.exp(x)
        tf.tile(x, [50])  # which nothing needs
        return tf.reduce_sum(tf.sin(tf.reshape(tf.tile(kept, [3]), [3, 1000])), 0) * kept

    assert footprint.peak(chain.get_concrete_function().graph) == 4 * (1000 + 3000 + 3000)


def test_each_saving_lowers_the_estimate(small_chunks):
    ready = prepared(hub_models.wide(), data=hub_models.tokens(), batch_size=16)[1]
    ladder = [Savings(), Savings(True), Savings(True, True, True), Savings(True, True, True, 4)]
    sizes = [budget.Budget(ready, None).trace(Plan(savings=one)).footprint.activations for one in ladder]
    assert sizes == sorted(set(sizes), reverse=True)


def needing(monkeypatch, megabytes_per_row):
    """Stands for the estimate: recomputing halves it, and micro-batches divide it."""

    def needed(own, plan, rows=None):
        share = (1 + bool(plan.savings.recompute)) * plan.savings.micro_batches
        return megabytes_per_row * budget.MB * (rows or own.rows) / share + 1000 * budget.MB * plan.jit_compile

    monkeypatch.setattr(budget.Budget, "needed", needed)


@pytest.mark.parametrize(
    ("normalised", "limit", "recomputes", "count"),
    [(False, 80, False, 1), (False, 45, False, 2), (True, 45, True, 1), (False, 6, True, 8)],
)
def test_auto_takes_the_fastest_savings_that_fit(monkeypatch, clock, normalised, limit, recomputes, count):
    needing(monkeypatch, 10)
    overrides = [f"compile.memory_limit_mb={limit}", "run_dir=run"]
    assert_like_keras(lambda: with_blocks(normalised), arrays, overrides)
    ran = summary("run")["effective"]
    assert (bool(ran["recompute"]), ran["micro_batches"], clock.reaches) == (recomputes, count, {None})


@pytest.mark.parametrize(("limit", "remedy"), [(17, "A batch size of 3 would fit"), (4, "No batch size would fit")])
def test_if_nothing_fits_it_says_what_would(monkeypatch, limit, remedy):
    needing(monkeypatch, 10)
    with pytest.raises(BadInput, match=f"needs about 40 MB .*weights .* allows {limit}. {remedy}"):
        fit(with_blocks(), **arrays(), overrides=[f"compile.memory_limit_mb={limit}"])


def test_a_large_step_starts_lean_and_takes_up_kernels_once_they_are_compiled(monkeypatch, clock):
    monkeypatch.setattr(space, "LARGE_FORWARD_BYTES", 0)
    monkeypatch.setattr(fitting, "LARGE_LOGITS_BYTES", 1)
    monkeypatch.setattr(Library, "has", lambda *_: False)
    clock.passed, clock.asks_until_kernels, clock.by_plan = 0.0, 3, lambda plan: 1 - plan.kernels / 2
    assert_like_keras(language_model, lambda: sequences(12) | {"epochs": 10}, [], 1e-4)
    first, last = clock.ran[0], clock.ran[-1]
    assert first.rewrites and first.savings.chunked_loss and not first.kernels
    assert last.kernels and last.savings.chunked_loss


def test_a_large_step_that_must_have_kernels_starts_on_the_plan_that_it_would_with_them_compiled(monkeypatch, clock):
    monkeypatch.setattr(space, "LARGE_FORWARD_BYTES", 0)
    monkeypatch.setattr(Library, "has", lambda *_: False)
    fit(language_model(), **sequences(12), overrides=["compile.kernels=true"])
    assert clock.ran[0].kernels and not clock.ran[0].jit_compile


def test_a_resumed_run_keeps_its_savings(monkeypatch, cli):
    needing(monkeypatch, 10)
    cli("train.steps=4", "compile.memory_limit_mb=400", "run_dir=run")
    needing(monkeypatch, 1)
    assert "2 micro-batches (resumed)" in cli("resume", "run", "train.steps=8").out


def under_a_gpu_s_memory():
    data = dict(zip("xy", hub_models.tokens(32), strict=True)) | {"batch_size": 32, "verbose": 0}
    with pytest.raises(tf.errors.ResourceExhaustedError):
        model = hub_models.wide()
        model.compile(jit_compile=False)
        model.fit(**data)

    def make():
        model = hub_models.wide()
        model.compile(keras.optimizers.SGD(1.0), jit_compile=False)
        return model

    with tf.device("CPU:0"):
        expected = seeded(make)
        history = expected.fit(**data).history
    model = seeded(make)
    assert_same_history(fit(model, **data, overrides=["compile.jit_compile=false", "run_dir=run"]), history)
    assert_same_weights(model, expected)
    assert summary("run")["effective"]["chunked_loss"] and summary("run")["effective"]["device_type"] == "GPU"
    return " ".join(summary("run")["tuning"]["notes"])


@pytest.mark.gpus(1, megabytes=240)
def test_a_model_that_a_gpu_cannot_hold_under_fit_trains_on_it():
    assert "ran out" not in under_a_gpu_s_memory()


@pytest.mark.gpus(1, megabytes=240)
def test_a_gpu_that_runs_out_of_memory_steps_down_and_goes_on(monkeypatch):
    needing(monkeypatch, 0)
    assert re.search(r"ran out of memory under: graph\.", under_a_gpu_s_memory())
