"""Continuing prompts with a fine-tuned language model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from trainer.data import tokens
from trainer.errors import BadInput
from trainer.models.presets import keras_hub

PROMPTS_AT_ONCE = 8
LENGTH_STEP = 32  # each length is traced anew, so lengths are rounded up


@dataclass(frozen=True)
class Sampling:
    """How a prompt is continued."""

    max_tokens: int = 64
    temperature: float = 0.0  # 0 always takes the likeliest token


def continuations(task: keras.Model, prompts: list[str], sampling: Sampling, seed: int | None) -> list[str]:
    samplers, tokenizer = keras_hub().samplers, task.preprocessor.tokenizer
    rows = [np.concatenate([tokens.start_tokens(task), ids]).astype("int32") for ids in tokens.tokenised(task, prompts)]
    limit = tokens.positions(task)
    for number, row in enumerate(rows, 1):
        if not len(row):
            raise BadInput(f"Prompt {number} is empty, and this model needs a token to start from. Write one.")
        if limit and len(row) >= limit:
            raise BadInput(f"Prompt {number} has {len(row)} tokens, and the model reads {limit} in all. Shorten it.")
    sampler = samplers.RandomSampler(seed, temperature=sampling.temperature) if sampling.temperature else "greedy"
    task.compile(sampler=sampler)
    stops, texts = _stop_tokens(tokenizer), []
    for batch in itertools.batched(rows, PROMPTS_AT_ONCE, strict=False):
        length = -(-(max(map(len, batch)) + sampling.max_tokens) // LENGTH_STEP) * LENGTH_STEP
        inputs = tokens.model_inputs(task, tokens.ragged(batch), min(length, limit or length))
        for prompt, generated in zip(batch, _generated(task, inputs, stops), strict=True):
            following = generated[len(prompt) :][: sampling.max_tokens]
            texts.append(
                _text_after(tokenizer, prompt.tolist(), [*itertools.takewhile(lambda t: t not in stops, following)])
            )
    return texts


def generating_endpoint(task: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    """For a SavedModel: from prompts to what likeliest follows them, within the length that the model trained on."""
    task.compile(sampler="greedy")
    tokenizer, stops = task.preprocessor.tokenizer, _stop_tokens(task.preprocessor.tokenizer)

    def generate(text: tf.Tensor) -> tf.Tensor:
        prompt = task.preprocessor.generate_preprocess(text)
        whole = task.generate_step(prompt, stop_token_ids=stops)
        is_stop = tf.reduce_any(whole["token_ids"][..., None] == stops, -1)
        is_new = whole["padding_mask"] & ~prompt["padding_mask"] & ~is_stop
        return tokenizer.detokenize(tf.ragged.boolean_mask(whole["token_ids"], is_new))

    return generate


def _stop_tokens(tokenizer: keras.Layer) -> list[int]:
    return [getattr(tokenizer, name) for name in ("end_token_id", "end_token2_id") if hasattr(tokenizer, name)]


def _generated(task: keras.Model, inputs: dict, stops: list[int]) -> list[list[int]]:
    """Without its preprocessor, a task gives tokens. Only those can be cut to the same number for every prompt."""
    preprocessor, task.preprocessor = task.preprocessor, None
    try:
        return task.generate(inputs, stop_token_ids=stops)["token_ids"].tolist()
    finally:
        task.preprocessor = preprocessor


def _text_after(tokenizer: keras.Layer, prompt: list[int], following: list[int]) -> str:
    """Decoded with the prompt, since some tokenizers drop the space before a first word."""
    before, whole = tokenizer.detokenize([prompt, prompt + following])
    return whole.removeprefix(before)
