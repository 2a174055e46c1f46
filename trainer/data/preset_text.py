"""A text or JSON-lines file, for a preset that predicts the next token."""

import re
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from trainer.aliases import Nest
from trainer.data import paths, text_files, tokens
from trainer.data.examples import Description, Examples, split
from trainer.errors import BadInput

# A tokenizer needs far more memory than its text, so a long one goes in pieces. No token spans such a line end.
PIECE = re.compile(r".{4096,}?\S\n(?=\S)|.+", re.DOTALL)


def documents(
    path: str,
    length: int | None,
    encoding: str,
    validation_fraction: float,
    seed: int | None,
    text: text_files.Names = None,
) -> Examples:
    file = paths.existing(path)
    if text_files.is_json_lines(file):
        texts = [one for one in text_files.each_text(file, encoding, text) if one.strip()]
        if not texts:
            raise BadInput(f"Every text in {file} is empty. Check data.text.")
        train, validation = ([texts[row] for row in rows] for rows in split(len(texts), validation_fraction, seed))
    elif text is not None:
        raise BadInput(f"data.text names a field of JSON lines, and {file} is plain text. End its name in .jsonl.")
    else:
        train, validation = _start_and_end(text_files.whole(file, encoding).strip(), validation_fraction, path)
    description = Description([length], 0, "next_token", source="preset_text")
    description.encoding = {"encoding": encoding, "text": text}

    def preprocess(task: keras.Model) -> Examples:
        description.input_shape = [tokens.set_length(task, length)]
        description.outputs = description.vocabulary = task.preprocessor.tokenizer.vocabulary_size()
        parts = [
            tokens.TokenRows(task, _windows(task, one), None, seed) if one else None for one in (train, validation)
        ]
        return Examples(parts[0], parts[1], description)

    return Examples(train, validation, description, preprocess=preprocess)


def _start_and_end(text: str, fraction: float, path: str) -> tuple[list[str], list[str]]:
    """The end is held out whole, from between two words: random windows would have their neighbours trained on."""
    if not fraction:
        return [text], []
    edge = int(len(text) * (1 - fraction))
    between = max(text.rfind(space, 0, edge + 1) for space in " \n")
    edge = between if between > 0.9 * edge else edge  # some scripts have no spaces
    if not edge:
        raise BadInput(f"{path} is too short to hold some out. Add more, or set data.validation_fraction=0.")
    return [text[:edge]], [text[edge:]]


def _windows(task: keras.Model, texts: list[str]) -> list[np.ndarray]:
    """Each text in as many rows as it needs. A row has one token more than the model reads: the last one's label."""
    preprocessor, start = task.preprocessor, tokens.start_tokens(task)
    length = preprocessor.sequence_length
    end = preprocessor.tokenizer.end_token_id if preprocessor.add_end_token else None
    pieces = [PIECE.findall(text) for text in texts]
    tokenised = iter(tokens.tokenised(task, [piece for own in pieces for piece in own]))
    rows = []
    for own in pieces:
        ids = np.concatenate([*(next(tokenised) for _ in own), np.array([] if end is None else [end], "int32")])
        if start:  # some models fail without it, so every row has it
            rows += [np.concatenate([start, ids[at : at + length]]) for at in range(0, len(ids), length)]
        else:
            rows += [ids[at : at + length + 1] for at in range(0, len(ids) - 1, length)]
    if not rows:
        raise BadInput("The text has too few tokens to learn from. Add more.")
    return rows


def serving_inputs(description: Description, task: keras.Model) -> tuple[Nest, Callable]:
    return tf.TensorSpec([None], tf.string, "text"), task.preprocessor.generate_preprocess
