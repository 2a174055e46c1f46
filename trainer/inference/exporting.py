"""A trained model in a form that needs neither Keras nor this package."""

import shutil
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from trainer.aliases import Nest
from trainer.config.presets import uses_preset
from trainer.devices import cudnn
from trainer.errors import BadInput, first_line
from trainer.inference import converting
from trainer.inference.generating import generating_endpoint
from trainer.inference.trained import Trained

CONVERTERS = {"onnx": converting.to_onnx, "litert": converting.to_litert}
PACKAGES = {"onnx": "tf2onnx", "openvino": "openvino"}


def export(trained: Trained, format: str, output: Path) -> None:
    """It is traced without cuDNN, whose op a machine with no GPU cannot serve."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=output.parent, prefix=".draft") as folder,
            cudnn.generic_loops(trained.model),
        ):
            draft = Path(folder, output.name)
            if format == "saved_model":
                _saved_model(trained, draft)
            elif format == "preset":
                _preset(trained, draft)
            elif format in CONVERTERS:
                CONVERTERS[format](trained.model, _model_inputs(trained, named=True), draft)
            else:
                trained.model.export(draft, format, verbose=False, input_signature=[_model_inputs(trained)])
            # Only the run's own earlier export can be in the way.
            shutil.rmtree(output, ignore_errors=True)
            for made in Path(folder).iterdir():
                made.replace(output.with_name(made.name))
    except ImportError as error:
        remedy = f" Install it: pip install {PACKAGES[format]}" if format in PACKAGES else ""
        raise BadInput(f"--format {format} needs another package: {first_line(error).rstrip('.')}.{remedy}") from None
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def _preset(trained: Trained, path: Path) -> None:
    if not uses_preset(trained.config):
        raise BadInput("--format preset is for runs of model=preset. Leave it out, to get a SavedModel.")
    trained.model.save_to_preset(str(path))


def _model_inputs(trained: Trained, named: bool = False) -> Nest:
    if trained.description and not uses_preset(trained.config):
        return tf.TensorSpec([None, *trained.description.input_shape], trained.input_dtype, "inputs")
    if not getattr(trained.model, "inputs", None):
        raise BadInput("The run does not record this model's inputs. Load it in Python and call model.export().")
    return keras.tree.map_structure(
        lambda one: tf.TensorSpec(one.shape, one.dtype, one.name if named else None), trained.model.input
    )


def _saved_model(trained: Trained, path: Path) -> None:
    """`serve` takes raw inputs, and `serve_encoded` the model's own. Both give the model's output."""
    model, encoded = trained.model, _model_inputs(trained)
    raw, preprocess = encoded, lambda inputs: inputs
    if hasattr(trained.source, "serving_inputs"):
        raw, preprocess = trained.source.serving_inputs(*trained.source_arguments)
    archive = keras.export.ExportArchive()
    archive.track(model)
    if isinstance(preprocess, tf.Module):  # it may hold lookup tables
        archive.track(preprocess)
    archive.add_endpoint("serve", lambda inputs: model(preprocess(inputs), training=False), [raw])
    archive.add_endpoint("serve_encoded", lambda inputs: model(inputs, training=False), [encoded])
    if trained.description and trained.description.class_names:
        names = trained.description.class_names
        archive.add_endpoint("class_names", lambda: tf.constant(names), [])
    if trained.description and trained.description.source == "preset_text":
        archive.add_endpoint("generate", generating_endpoint(model), [raw])
    archive.write_out(str(path), verbose=False)
