"""ONNX and LiteRT files, run by their real runtimes."""

import sys

import onnxruntime
import tiny_presets
from ai_edge_litert.interpreter import Interpreter
from support import *

from trainer.inference import converting


def run_onnx(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def run_litert(path, inputs):
    [output] = Interpreter(path).get_signature_runner()(**inputs).values()
    return output


def assert_exports_like_keras(cli, inputs):
    expected = keras.saving.load_model("run/model.keras")(inputs.get("inputs", inputs))
    for format, run in (("onnx", run_onnx), ("litert", run_litert)):
        assert "note" not in cli("export", "run", "--format", format, "-o", f"{format}.bin").err
        np.testing.assert_allclose(run(f"{format}.bin", inputs), expected, atol=1e-4)


@pytest.mark.parametrize("model", [["model=convnet"], ["model=transformer", "model.depth=1"], ["model=lstm"]])
def test_built_in_models(cli, model):
    cli(*model, *EAGER, "train.steps=1", "data.validation_fraction=0", "run_dir=run")
    assert_exports_like_keras(cli, {"inputs": np.random.default_rng(0).uniform(0, 16, (3, 8, 8)).astype("float32")})


def test_a_preset_s_inputs_keep_their_names(cli):
    tiny_presets.text_classifier(Path("preset"))
    rows = [f"{text},{number % 2}" for number, text in enumerate(tiny_presets.sentences(8, 4))]
    Path("rows.csv").write_text("\n".join(["text,label", *rows]))
    data = ["data=csv", "data.path=rows.csv", "data.target=label"]
    cli("model=preset", "model.name=preset", *data, *EAGER, "train.steps=1", "run_dir=run")
    encoded = keras.saving.load_model("run/model.keras").preprocessor(tiny_presets.sentences(3, 4))
    assert_exports_like_keras(cli, {name: np.asarray(value, "int32") for name, value in encoded.items()})


def test_ops_that_a_format_lacks_are_told(capsys):
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(tf.math.bessel_i0e, output_shape=(2,))])
    with pytest.raises(trainer.BadInput, match=r"ONNX cannot express this model: .*BesselI0e"):
        converting.to_onnx(model, tf.TensorSpec([None, 2]), Path("model.onnx"))
    assert not Path("model.onnx").exists()
    with pytest.raises(trainer.BadInput, match=r"LiteRT cannot express this model: .*BesselI0e"):
        converting.to_litert(model, tf.TensorSpec([None, 2]), Path("model.tflite"))
    any_length = keras.Sequential([keras.Input((None, 2)), layers.SimpleRNN(2)])
    converting.to_litert(any_length, tf.TensorSpec([None, None, 2]), Path("model.tflite"))
    assert "Flex delegate" in capsys.readouterr().err


def test_a_missing_package_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    run = REPOSITORY / "tests/format_1"
    assert "pip install tf2onnx" in cli("export", run, "--format", "onnx", "-o", "model.onnx", status=2).err
