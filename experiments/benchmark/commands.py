"""Times each command as a whole process, on an input and on one ten times as large, beside a plain Keras script that
does the same. Prints a Markdown table."""

import argparse
import contextlib
import os
import shutil
import struct
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from measuring import command, python

MLP = "[L.Flatten(), L.Dense(256, 'relu'), L.Dense(128, 'relu'), L.Dense(10)]"
PRELUDE = f"""
import keras, os, numpy as np
from keras import layers as L

def built(layers=None):
    model = keras.Sequential(layers or {MLP})
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model

def arrays():
    file = np.load("rows.npz")
    return file["x"], file["y"]

def standardised(x):
    return (x - x.mean(0)) / x.std(0)

def first_step(x, y, layers=None):
    model = built(layers)
    model.fit(x, y, batch_size=64, steps_per_epoch=1)
    model.save("plain.keras")

def saved():
    return keras.saving.load_model("run/model.keras")
"""
NPZ = ["data=npz", "data.path=rows.npz", "model.widths=[256,128]"]
ONE_STEP = ["train.steps=1", "data.validation_fraction=0"]
FIT = "x, y = arrays(); model = built(); {}(model, x, y, batch_size=64, epochs=5, validation_split=0.2, verbose=2)"

# Our command's arguments or our script, and the plain script. Later rows use the run that "train" leaves.
ROWS = {
    "npz": ([*NPZ, *ONE_STEP], "x, y = arrays(); first_step(standardised(x), y)"),
    "idx": (
        ["data=idx", "data.path=idx", *ONE_STEP],
        "x = np.fromfile('idx/train-images-idx3-ubyte', 'uint8', offset=16).reshape(-1, 784)\n"
        "first_step(x / np.float32(255), np.fromfile('idx/train-labels-idx1-ubyte', 'uint8', offset=8))",
    ),
    "csv": (
        ["data=csv", "data.path=table.csv", "data.target=label", *ONE_STEP],
        "read = lambda columns, dtype: np.loadtxt('table.csv', dtype, delimiter=',', skiprows=1, usecols=columns)\n"
        "*kinds, y = (np.unique(one, return_inverse=True)[1] for one in read((12, 13, 14), 'U3').T)\n"
        "hot = [keras.utils.to_categorical(one) for one in kinds]\n"
        "first_step(np.hstack([standardised(read(range(12), 'float32')), *hot], dtype='float32'), y)",
    ),
    "text": (
        ["data=text", "data.path=text.txt", "data.length=64", "model=lstm", *ONE_STEP],
        "ids = np.unique(list(open('text.txt').read()), return_inverse=True)[1]\n"
        "rows = ids[: len(ids) // 65 * 65].reshape(-1, 65)\n"
        "first_step(rows[:, :-1], rows[:, 1:], [L.Embedding(27, 64), L.LSTM(128, return_sequences=True), L.Dense(27)])",
    ),
    "images": (
        ["data=images", "data.path=images", "data.size=[64,64]", "model.widths=[8]", "train.epochs=1"],
        "train, held = keras.utils.image_dataset_from_directory(\n"
        "    'images', batch_size=64, image_size=(64, 64), validation_split=0.2, subset='both', seed=0)\n"
        "model = built([L.Rescaling(1 / 255), L.Flatten(), L.Dense(8, 'relu'), L.Dense(4)])\n"
        "model.fit(train, validation_data=held); model.save('plain.keras')",
    ),
    "fit": ("import trainer; " + FIT.format("trainer.fit"), FIT.format("keras.Model.fit")),
    "train": ([*NPZ, "train.epochs=5", "run_dir=run"], FIT.format("keras.Model.fit") + "; model.save('plain.keras')"),
    "resume": (
        ["resume", "run", "train.epochs=6"],
        "model = saved(); model.fit(*arrays(), 64, validation_split=0.2, verbose=2); model.save('plain.keras')",
    ),
    "evaluate": (["evaluate", "run", "data.path=rows.npz"], "saved().evaluate(*arrays(), 64, verbose=2)"),
    "predict": (
        ["predict", "run", "rows.npz"],
        "np.savetxt('plain.csv', saved().predict(arrays()[0], 64, verbose=2).argmax(1), '%d')",
    ),
    "export": (["export", "run"], "saved().export('plain')"),
    "compare": (["compare", "many"], None),
    "explain": (["explain", *NPZ], None),
    "tune": (["tune", *NPZ], None),
    "doctor": (["doctor"], None),
    "help": (["--help"], None),
}
SAME_AT_ANY_SIZE = ("export", "doctor", "help")


def write_inputs(scale: int) -> None:
    """At scale 1: 12,000 rows of 784 numbers, a table of 100,000 rows, 1 MB of text and 1,000 images."""
    import tensorflow as tf

    random, rows = np.random.default_rng(0), 12_000 * scale
    x, y = random.integers(256, size=(rows, 784), dtype="uint8"), random.integers(10, size=rows, dtype="uint8")
    np.savez("rows.npz", x=x / np.float32(255), y=y)
    Path("idx").mkdir()
    Path("idx/train-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, rows, 28, 28) + x.tobytes())
    Path("idx/train-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, rows) + y.tobytes())
    numbers = ", ".join(f"round(random() * 100, 3) AS n{index}" for index in range(12))
    labels = "'c' || (range % 9) AS colour, 'k' || (range % 30) AS kind, 'y' || (range % 3) AS label"
    duckdb.sql("SET enable_progress_bar = false")
    duckdb.sql(f"COPY (SELECT {numbers}, {labels} FROM range({100_000 * scale})) TO 'table.csv'")
    Path("text.txt").write_bytes(random.integers(ord("a"), ord("z") + 1, 10**6 * scale, "uint8").tobytes())
    picture = tf.io.encode_jpeg(random.integers(256, size=(128, 128, 3), dtype="uint8")).numpy()
    for number in range(1000 * scale):
        Path(f"images/{number % 4}").mkdir(parents=True, exist_ok=True)
        Path(f"images/{number % 4}/{number}.jpg").write_bytes(picture)


def copy_run(times: int) -> None:
    for number in range(times):
        Path(f"many/{number}").mkdir(parents=True)
        for name in ("summary.json", "config.yaml"):
            shutil.copy(Path("run", name), f"many/{number}")


def script(text: str) -> float:
    # Keras's own iterators can sleep for a minute at exit.
    return python("-c", f"{PRELUDE}\n{text}\nos._exit(0)").seconds


def measure(name: str, scale: int) -> list[float]:
    """Our seconds and the plain script's, with NaN for what is not timed."""
    ours, plain = ROWS[name]
    if scale > 1 and name in SAME_AT_ANY_SIZE:
        return [np.nan, np.nan]
    if name == "compare":
        copy_run(20 * scale)
    seconds = script(ours) if isinstance(ours, str) else command(*ours).seconds
    return [seconds, script(plain) if plain else np.nan]


def one_round(names: list[str]) -> list[list[float]]:
    """With new inputs and an empty cache, so that no round gains from the one before."""
    rows: list[list[float]] = [[] for _ in names]
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["XDG_CACHE_HOME"] = folder
            write_inputs(scale)
            for name, row in zip(names, rows, strict=True):
                row += measure(name, scale)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=ROWS, help="of rows; by default, all")
    parser.add_argument("--rounds", type=int, default=2, help="of which each cell's fastest counts")
    options = parser.parse_args()
    names = options.names or list(ROWS)
    fastest = np.min([one_round(names) for _ in range(options.rounds)], 0)
    print("| Seconds | `trainer` | plain Keras | `trainer`, 10x | plain Keras, 10x |\n|---|---|---|---|---|")
    for name, row in zip(names, fastest, strict=True):
        print(f"| {name} | {' | '.join('' if np.isnan(seconds) else f'{seconds:.1f}' for seconds in row)} |")


if __name__ == "__main__":
    main()
