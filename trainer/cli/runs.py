"""The commands that take runs: `compare`, `evaluate`, `predict` and `export`."""

import argparse
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.errors import BadInput
from trainer.reports import compare as comparing
from trainer.reports import text
from trainer.storage import files
from trainer.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from trainer.inference.trained import Trained

FORMATS = {
    "saved_model": "saved_model",
    "onnx": "model.onnx",
    "litert": "model.tflite",
    "openvino": "model.xml",
    "preset": "preset",
}
OVERRIDE = re.compile(r"[+~]*[\w.@/]+=")  # and not a text with an equals sign further on


def compare(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("trainer compare", description="Tabulate runs, or folders of runs.")
    parser.add_argument("paths", nargs="*", default=["runs"], metavar="PATH")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_intermixed_args(arguments)
    comparison = comparing.compare(options.paths)
    if options.json:
        print(json.dumps(files.strict(comparison), indent=1, default=str))
    else:
        comparing.show(comparison)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"trainer {command}", description=description)
    parser.add_argument("run", help="the run's folder")
    return parser


def _open(run: str, overrides: list[str]) -> Trained:
    from trainer.cli import quiet
    from trainer.config.loading import amend
    from trainer.config.schema import Distribute

    folder = RunFolder.existing(run)
    if not (folder.model_file.exists() or folder.weights_file.exists()):
        raise BadInput(f"{folder.path} has no trained model yet. Finish it with: trainer resume {folder.quoted}")
    # The devices that trained a model need not be there to use it.
    config = amend(folder.config() | {"distribute": vars(Distribute())}, overrides)
    devices = quiet.start(config)
    from trainer.inference.trained import Trained

    return Trained(folder, config, devices)


def evaluate(arguments: list[str]) -> None:
    parser = _parser("evaluate", "Score a trained model on its validation data, or on all of other data.")
    parser.add_argument("overrides", nargs="*", help="such as data.path=test.csv")
    parser.add_argument(
        "--per-class", action="store_true", help="also print each class's scores and a confusion matrix"
    )
    options = parser.parse_intermixed_args(arguments)
    other_data = any(override.lstrip("+").startswith(("data=", "data.")) for override in options.overrides)
    trained = _open(options.run, options.overrides)
    from trainer.inference.evaluating import evaluate as score
    from trainer.run.startup import process_settings

    with process_settings(trained.config, trained.devices):
        logs, tables = score(trained, other_data, options.per_class)
    print(json.dumps(files.strict(logs)))
    for title, grid in tables.items():
        text.console().print("", text.table(title, *grid))


def predict(arguments: list[str]) -> None:
    parser = _parser("predict", "Write a trained model's predictions as CSV.")
    parser.add_argument(
        "words", nargs="*", metavar="INPUT [overrides]", help="raw data of the kind trained on, or a text"
    )
    parser.add_argument("-o", "--output", type=Path, help="the CSV to write; by default, standard output")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class's probability")
    parser.add_argument("--max-tokens", type=int, help="the most that a language model adds to a prompt; 64 by default")
    parser.add_argument("--temperature", type=float, help="above 0, a language model samples; 0 by default")
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.words if OVERRIDE.match(word) and not Path(word).exists()]
    inputs = [word for word in options.words if word not in overrides]
    if len(inputs) > 1:
        raise BadInput("predict takes one input: a file, a folder of images, or a text in quotes.")
    sampling = {key: value for key in ("max_tokens", "temperature") if (value := getattr(options, key)) is not None}
    if sampling.get("max_tokens", 1) < 1 or not sampling.get("temperature", 0) >= 0:
        raise BadInput("--max-tokens must be 1 or more, and --temperature 0 or more.")
    if options.output and options.output.exists():
        raise BadInput(f"{options.output} exists already. Remove it, or choose another --output.")
    trained = _open(options.run, overrides)
    source = inputs[0] if inputs else trained.config.data.get("path")
    if source is None:
        raise BadInput("Name the data to predict on: trainer predict RUN INPUT.")
    from trainer.inference.generating import Sampling
    from trainer.inference.predicting import write_predictions

    write_predictions(
        trained, str(source), options.output, Sampling(**sampling) if sampling else None, options.probabilities
    )


def export(arguments: list[str]) -> None:
    parser = _parser("export", "Write a trained model in a form that needs neither Keras nor this package.")
    parser.add_argument("overrides", nargs="*", help="such as imports=[my_layers]")
    parser.add_argument("--format", choices=FORMATS, default="saved_model")
    parser.add_argument("-o", "--output", type=Path, help="by default, inside the run's folder")
    options = parser.parse_intermixed_args(arguments)
    if options.output and options.output.exists():
        raise BadInput(f"{options.output} exists already. Remove it, or choose another --output.")
    trained = _open(options.run, options.overrides)
    from trainer.inference.exporting import export as write

    output = options.output or trained.folder.path / FORMATS[options.format]
    write(trained, options.format, output)
    print(f"exported {output}")
