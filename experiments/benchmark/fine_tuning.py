"""Times a step of fine-tuning distilgpt2, and takes the peak resident memory. Each contender has a process.

All weights train in float32 with AdamW, on random tokens. The best epoch after the first counts. The model comes from
Hugging Face. Run it twice on a new machine: `trainer.fit` starts without kernels until they are compiled.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import python

MODEL, VOCABULARY, LEARNING_RATE = "distilbert/distilgpt2", 50_257, 5e-5
CONTENDERS = ("fit", "fit-xla", "torch", "trainer", "trainer-limited")
PLANNED_EPOCHS = 1000  # so that the tuner decides as in a real run, which is stopped long before


class Epochs:
    """Times each epoch, and writes the report after the last."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.noted, self.began = options, [], time.perf_counter()

    def end(self, loss: float) -> bool:
        """Returns whether that was the last."""
        self.noted.append((time.perf_counter() - self.began, loss))
        if is_last := len(self.noted) == self.options.epochs:
            self.options.report.write_text(json.dumps(self.noted))
        self.began = time.perf_counter()
        return is_last


def tokens_and_next(options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    shape = (options.steps * options.batch_size, options.length + 1)
    text = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype="int32")
    return text[:, :-1], text[:, 1:]


def with_keras(contender: str, options: argparse.Namespace) -> None:
    import keras
    import keras_hub

    task = keras_hub.models.CausalLM.from_preset(f"hf://{MODEL}", preprocessor=None)
    task.compile(
        optimizer=keras.optimizers.AdamW(LEARNING_RATE),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
        jit_compile=contender == "fit-xla",
    )
    x, y = tokens_and_next(options)
    train, more = keras.Model.fit, {}
    if contender.startswith("trainer"):
        import trainer

        limit = [f"compile.memory_limit_mb={options.limit_mb}"] * (contender == "trainer-limited")
        train, more = trainer.fit, {"overrides": [*limit, *options.override]}
    epochs = Epochs(options)

    def note(_, logs) -> None:
        task.stop_training = epochs.end(float(logs["loss"]))

    noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    inputs = {"token_ids": x, "padding_mask": np.ones_like(x)}
    train(task, inputs, y, batch_size=options.batch_size, epochs=PLANNED_EPOCHS, verbose=0, callbacks=[noting], **more)
    if contender.startswith("fit"):
        # Keras's own iterators can sleep for a minute at exit.
        os._exit(0)


def with_torch(options: argparse.Namespace) -> None:
    """Without the accuracy, which is in PyTorch's favour."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.train()
    adam = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    batches = [torch.tensor(one).long().chunk(options.steps) for one in tokens_and_next(options)]

    def step(x, y) -> float:
        adam.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, use_cache=False).logits.flatten(0, -2), y.flatten())
        loss.backward()
        adam.step()
        return loss.item()

    epochs = Epochs(options)
    for _ in range(options.epochs):
        epochs.end(float(np.mean([step(x, y) for x, y in zip(*batches, strict=True)])))


def measured(contender: str, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "epochs.json")
        interpreter = options.torch if contender == "torch" else sys.executable
        arguments = [__file__, *sys.argv[1:], "--contenders", contender, "--report", report]
        cost = python(*arguments, interpreter=interpreter, verbose=options.verbose)
        seconds, losses = zip(*json.loads(report.read_text()), strict=True)
    step = min(seconds[1:]) / options.steps
    print(
        f"{contender:16} {step:7.2f} s a step  {cost.peak_mb:6.0f} MB  first epoch {seconds[0]:4.0f} s  "
        f"loss {losses[-1]:.3f}",
        flush=True,
    )
    return {"step_seconds": step, "peak_mb": cost.peak_mb, "first_epoch_seconds": seconds[0], "loss": losses[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default all, and torch if it is given")
    parser.add_argument("--torch", metavar="PYTHON", help="the interpreter to run PyTorch and transformers with")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=2, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit-mb", type=int, default=3500, help="for trainer-limited")
    parser.add_argument("--override", action="append", default=[], help="for trainer.fit; may repeat")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)  # which makes this a contender's process
    options = parser.parse_args()
    contenders = options.contenders or [one for one in CONTENDERS if one != "torch" or options.torch]
    if "torch" in contenders and not options.torch:
        parser.error("the contender torch needs --torch")
    if not 2 <= options.epochs <= PLANNED_EPOCHS:
        parser.error(f"--epochs must be from 2 to {PLANNED_EPOCHS}, since the first one compiles")
    if options.report:
        with_torch(options) if contenders == ["torch"] else with_keras(contenders[0], options)
        return
    results = {contender: measured(contender, options) for contender in contenders}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
