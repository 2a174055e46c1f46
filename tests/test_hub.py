"""KerasHub's models give the weights of their own `fit`, under the rewrites and each saving of memory."""

import functools
import json

import hub_models
import keras_hub
from support import *

from trainer.compilation import rewrites
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan, Reach, Savings
from trainer.compilation.rewrites import attention_forms
from trainer.compilation.savings import projection

LEAN = ["compile.chunked_loss=true", "compile.blockwise_attention=true", "compile.recompute=true"]
FORMS = {
    "stock": [*GRAPH, "compile.rewrites=true", *LEAN, "compile.micro_batches=2"],
    "kernels": [*GRAPH, "compile.kernels=true", "compile.chunked_loss=true"],
    "xla": [*XLA, "compile.rewrites=true", *LEAN],
}
EVERYWHERE = {"fused_attention", "flat_dense", "fused_layer_norm"}
WITH_ROTATION = {"fused_rotary", "keras_ops"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(attention_forms, "BLOCK", 8)
    monkeypatch.setattr(projection, "CHUNK_BYTES", 0)
    monkeypatch.setattr(projection, "LEAST_ROWS", 16)


@functools.cache
def by_keras(family, lora, dropout):
    model = with_dense_gradients(seeded(lambda: hub_models.task(family, lora, dropout)))
    return model.fit(**hub_models.data(family), batch_size=4, verbose=0, shuffle=False).history, model


def trained(family, lora, overrides, dropout=True):
    """What really ran, once the result has proved to be Keras's."""
    model = seeded(lambda: hub_models.task(family, lora, dropout))
    before, (history, expected) = model.get_weights(), by_keras(family, lora, dropout)
    assert_same_history(
        fit(model, **hub_models.data(family), batch_size=4, overrides=[*overrides, "run_dir=run"]), history
    )
    assert_same_weights(model, expected, 5e-5)
    assert max(abs(new - old).max() for new, old in zip(model.get_weights(), before, strict=True)) > 2e-3
    return summary("run")["effective"]


@pytest.mark.parametrize("count", [1, 2], ids=["one", "two"])
@pytest.mark.parametrize("form", ["stock", "kernels"])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("family", hub_models.FAMILIES)
def test_each_family_gives_the_weights_of_its_own_fit(family, lora, form, count):
    ran = trained(family, lora, [*FORMS[form], *replicas(count)], dropout=count == 1)
    assert ran["chunked_loss"]
    if form == "kernels":
        assert set(ran["rewrites"]) >= EVERYWHERE | (WITH_ROTATION if family in ("llama", "gemma", "qwen") else set())
        assert "head" in ran["kernels"]
    else:
        assert len(ran["recompute"]) == 2 and ran["micro_batches"] == 2 and ran["blockwise_attention"]


@pytest.mark.parametrize(
    ("family", "lora", "more"),
    [("gpt2", False, ["compile.micro_batches=2"]), ("llama", True, replicas(2)), ("gemma", False, [])],
)
def test_the_savings_compile_under_xla(family, lora, more):
    ran = trained(family, lora, [*FORMS["xla"], *more], dropout=family != "llama")
    assert ran["xla_reach"] == "step" and ran["chunked_loss"] and len(ran["recompute"]) == 2


@pytest.mark.parametrize(
    "plan",
    [Plan(kernels=True), *(Plan(xla_reach=one, savings=Savings(blockwise_attention=True)) for one in (None, "step"))],
    ids=str,
)
def test_attention_with_capped_scores_is_rewritten(plan):
    backbone = keras_hub.models.GemmaBackbone(**hub_models.GROUPED, head_dim=6, attention_logit_soft_cap=1.5)
    layer, random = backbone.transformer_layers[0].attention, np.random.default_rng(0)
    inputs = [tf.constant(random.normal(0, 1.5, (2, 21, heads, 6)), tf.float32) for heads in (4, 2, 2)]
    mask = tf.constant(random.random((2, 21, 21)) < 0.7)

    def results():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = layer._compute_attention(*inputs, mask)
        return [y, *tape.gradient(y, inputs, tf.sin(y))]

    compiler = Compiler(backbone, replace(plan, rewrites=("fused_attention",)))
    for ours, theirs in zip(compiler.entry(results, Reach.STEP)(), results(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert compiler.rewritten["fused_attention"] == {layer.name} and compiler.savings_that_ran() == plan.savings


def test_kernels_are_recomputed_and_split():
    ran = trained("gpt2", False, [*FORMS["kernels"], "compile.recompute=true", "compile.micro_batches=3"])
    assert len(ran["recompute"]) == 2


def test_a_task_trains_on_text_with_its_own_preprocessing():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]

    def make():
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor(keras_hub.models.BertTokenizer(words), 8)
        model = hub_models.task("bert")
        model.preprocessor = preprocessor
        return model

    texts = ["good film", "very bad film", "bad", "very very good", "film"]
    assert_like_keras(make, lambda: {"x": texts, "y": [1, 0, 0, 1, 2], "batch_size": 2, "epochs": 2}, [])


def test_another_family_s_class_of_the_same_name_is_left_alone():
    norm = keras_hub.layers.RMSNormalization(4)
    model = keras.Sequential([keras.Input((4,)), norm])
    assert "fused_layer_norm" not in rewrites.fitting(model, rewrites.Target("CPU", kernels=True))


def test_explain_says_what_the_rewrites_reach_and_what_each_plan_holds(cli):
    named = ["model=custom", "model._target_=hub_models.wide", "data=custom", "data._target_=hub_models.tokens"]
    output = cli("explain", *named, *GRAPH, "compile.rewrites=true", "train.batch_size=8", "run_dir=out").out
    report = json.loads(Path("out/explain.json").read_text())
    # For a token: the projections, the scores and their use, and the head, which no rewrite reaches.
    block, head = 4 * 32 * 32 + 2 * 32 * 64 + 2 * 128 * 32, 32 * 8192
    assert report["flops_reached"] == pytest.approx(2 * block / (2 * block + head))
    plain, _, recomputed = report["memory_mb"].values()
    assert plain["weights"] == 1 and plain["optimizer"] == 2
    assert plain["activations"] >= 2 * 8 * 128 * 8192 * 4 / 2**20  # the logits, and their gradient
    assert recomputed["activations"] < plain["activations"] and "activations MB" in output
