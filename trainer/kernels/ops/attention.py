"""Attention that holds the scores of a few queries at a time. The backward pass computes them again.

Several heads of queries may share a head of keys and values. A query that may see no key attends to all alike, or
with `blind_is_zero` to none. Dropout keeps the weights that `kept` marks, times `kept_scale`.
"""

from typing import NamedTuple

import numpy as np

from trainer.kernels.base.functions import exp
from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit
from trainer.kernels.base.op import op
from trainer.kernels.base.product import ADD, PANEL, STORE, matmul, pack, packed_size
from trainer.kernels.base.threads import in_parallel
from trainer.kernels.base.vectors import (
    LANES,
    clear,
    copy,
    first,
    largest,
    load,
    load_flags,
    splat,
    store,
    total,
    where,
)

QUERIES = 24  # at a time
MASKED = -1e30
INPUTS = (
    "query[n queries heads depth] key[n keys key_heads depth] value[n keys key_heads value_depth]"
    " mask[mask_n mask_heads mask_queries keys]?:bool scale[] kept[n heads queries keys]?:bool kept_scale[]"
)
SETTINGS = "causal blind_is_zero"


class Block(NamedTuple):
    """Some queries of one head."""

    example: int
    head: int
    start: int
    rows: int
    keys: int  # that any of them may see


@inline
def _fits(a: Arguments) -> bool:
    axes = ((a.mask_n, a.n), (a.mask_heads, a.heads), (a.mask_queries, a.queries))
    for own, whole in axes:
        if own > 1 and own != whole or own == 0 < whole:  # noqa: RUF021
            return False
    return a.key_heads > 0 and a.heads % a.key_heads == 0


@inline
def _line(a: Arguments) -> int:
    """Of scores. An odd number of panels keeps the lines apart in the cache."""
    return (ceil_div(a.keys, PANEL) | 1) * PANEL


@inline
def _allowed(a: Arguments, example: int, head: int, query: int) -> Pointer:
    row = (example if a.mask_n > 1 else 0) * a.mask_heads + (head if a.mask_heads > 1 else 0)
    return a.mask + (row * a.mask_queries + (query if a.mask_queries > 1 else 0)) * a.keys


@jit
def _keys_within_mask(a: Arguments, example: int, head: int, start: int, stop: int) -> int:
    """A mask that is causal, or hides padding, spares the work on the keys after its last."""
    keys = min(1, a.keys)
    for query in range(start, stop):
        allowed, vectors = _allowed(a, example, head, query), splat(0.0)
        for i in range(0, a.keys, LANES):
            vectors = where(load_flags(allowed + i, a.keys - i), splat(np.float32(i // LANES + 1)), vectors)
        seen = int(largest(vectors)) * LANES
        if not a.blind_is_zero and (a.causal or not seen):
            return a.keys
        keys = max(keys, min(seen, a.keys))
    return keys


@inline
def _block(a: Arguments, example: int, head: int, start: int) -> Block:
    stop = min(start + QUERIES, a.queries)
    unmasked = min(stop, a.keys) if a.causal else a.keys
    keys = _keys_within_mask(a, example, head, start, stop) if address(a.mask) else unmasked
    return Block(example, head, start, stop - start, keys)


@inline
def _first_row(a: Arguments, block: Block) -> int:
    return (block.example * a.queries + block.start) * a.heads + block.head


@inline
def _hide(a: Arguments, block: Block, query: int, line: Pointer, value: float) -> None:
    """Writes `value` for each key that the query may not see."""
    if address(a.mask):
        allowed = _allowed(a, block.example, block.head, query)
        for i in range(0, block.keys, LANES):
            store(line + i, where(load_flags(allowed + i, block.keys - i), load(line + i), value))
    for key in range(query + 1, block.keys if a.causal else 0):
        line[key] = value


@jit
def _weights(a: Arguments, block: Block, weights: Pointer, key_columns: Pointer) -> None:
    query, keys = a.query + _first_row(a, block) * a.depth, block.keys
    matmul(
        weights,
        _line(a),
        query,
        a.heads * a.depth,
        1,
        key_columns,
        PANEL,
        a.depth * PANEL,
        block.rows,
        keys,
        a.depth,
        STORE,
    )
    for row in range(block.rows):
        line, top, sums = weights + row * _line(a), splat(-np.inf), splat(0.0)
        _hide(a, block, block.start + row, line, MASKED)
        for i in range(0, keys, LANES):
            score = where(first(keys - i), load(line + i), -np.inf)
            store(line + i, score)
            top = where(score > top, score, top)
        highest = largest(top)
        for i in range(0, keys, LANES):
            weight = exp((load(line + i) - highest) * a.scale[0])
            store(line + i, weight)
            sums += weight
        inverse = np.float32(1) / total(sums)
        for i in range(0, keys, LANES):
            store(line + i, load(line + i) * inverse)
        if a.blind_is_zero and highest <= np.float32(MASKED):
            clear(line, keys)


@jit
def _drop(a: Arguments, block: Block, weights: Pointer) -> None:
    for row in range(block.rows if address(a.kept) else 0):
        line = weights + row * _line(a)
        kept = a.kept + ((block.example * a.heads + block.head) * a.queries + block.start + row) * a.keys
        for i in range(0, block.keys, LANES):
            store(line + i, where(load_flags(kept + i, block.keys - i), load(line + i) * a.kept_scale[0], 0.0))


@inline
def _key_head(a: Arguments, example: int, head: int) -> tuple[int, int, int]:
    """Its first row among the keys, and the heads of queries that share it."""
    sharing = a.heads // a.key_heads
    return example * a.keys * a.key_heads + head, head * sharing, (head + 1) * sharing


@jit
def _forward(a: Arguments, task: int, thread: int) -> None:
    example, key_head = divmod(task, a.key_heads)
    row, first_head, end_head = _key_head(a, example, key_head)
    weights = a.scratch + thread * a.scratch_size
    key_columns = weights + QUERIES * _line(a)
    values, width = key_columns + packed_size(a.depth, a.keys), a.value_depth
    pack(key_columns, a.key + row * a.depth, a.depth, a.keys, 1, a.key_heads * a.depth)
    pack(values, a.value + row * width, a.keys, width, a.key_heads * width, 1)
    for head in range(first_head, end_head):
        for start in range(0, a.queries, QUERIES):
            block = _block(a, example, head, start)
            _weights(a, block, weights, key_columns)
            _drop(a, block, weights)
            y = a.y + _first_row(a, block) * width
            matmul(
                y,
                a.heads * width,
                weights,
                _line(a),
                1,
                values,
                PANEL,
                a.keys * PANEL,
                block.rows,
                width,
                block.keys,
                STORE,
            )


@op(
    f"{INPUTS} -> y[n queries heads value_depth] | scratch[threads scratch_size]",
    SETTINGS,
    lambda a: _fits(a),
    lambda a: (QUERIES * _line(a) + packed_size(a.depth, a.keys) + packed_size(a.keys, a.value_depth),),
)
def attention(a: Arguments) -> None:
    """`scale` must be positive."""
    in_parallel(_forward, a.n * a.key_heads, a.threads, a)


@jit
def _through_softmax(a: Arguments, block: Block, weights: Pointer, grads: Pointer) -> None:
    """Turns the gradients of the weights into those of the scores."""
    for row in range(block.rows):
        line, own, sums = weights + row * _line(a), grads + row * _line(a), splat(0.0)
        for i in range(0, block.keys, LANES):
            sums += where(first(block.keys - i), load(line + i) * load(own + i), 0.0)
        mean = total(sums)
        for i in range(0, block.keys, LANES):
            store(own + i, (load(own + i) - mean) * load(line + i) * a.scale[0])
        if address(a.mask):
            _hide(a, block, block.start + row, own, 0.0)


@jit
def _backward(a: Arguments, task: int, thread: int) -> None:
    example, key_head = divmod(task, a.key_heads)
    row, first_head, end_head = _key_head(a, example, key_head)
    depth, width, line = a.depth, a.value_depth, _line(a)
    weights = a.scratch + thread * a.scratch_size
    grads = weights + QUERIES * line
    key_columns = grads + QUERIES * line
    value_columns = key_columns + packed_size(depth, a.keys)
    keys = value_columns + packed_size(width, a.keys)
    key_grad = keys + packed_size(a.keys, depth)
    value_grad = key_grad + a.keys * depth
    pack(key_columns, a.key + row * depth, depth, a.keys, 1, a.key_heads * depth)
    pack(value_columns, a.value + row * width, width, a.keys, 1, a.key_heads * width)
    pack(keys, a.key + row * depth, a.keys, depth, a.key_heads * depth, 1)
    clear(key_grad, a.keys * (depth + width))
    for head in range(first_head, end_head):
        for start in range(0, a.queries, QUERIES):
            block = _block(a, example, head, start)
            at, count, seen = _first_row(a, block), block.rows, block.keys
            query, grad, query_grad = a.query + at * depth, a.grad + at * width, a.query_grad + at * depth
            _weights(a, block, weights, key_columns)
            matmul(
                grads, line, grad, a.heads * width, 1, value_columns, PANEL, width * PANEL, count, seen, width, STORE
            )
            _drop(a, block, grads)
            _through_softmax(a, block, weights, grads)
            _drop(a, block, weights)
            matmul(value_grad, width, weights, 1, line, grad, a.heads * width, PANEL, seen, width, count, ADD)
            matmul(query_grad, a.heads * depth, grads, line, 1, keys, PANEL, a.keys * PANEL, count, depth, seen, STORE)
            matmul(key_grad, depth, grads, 1, line, query, a.heads * depth, PANEL, seen, depth, count, ADD)
    for key in range(a.keys):
        copy(a.key_grad + (row + key * a.key_heads) * depth, key_grad + key * depth, depth)
        copy(a.value_grad + (row + key * a.key_heads) * width, value_grad + key * width, width)


def _backward_scratch(a: Arguments) -> tuple[int]:
    packed = packed_size(a.depth + a.value_depth, a.keys) + packed_size(a.keys, a.depth)
    return (2 * QUERIES * _line(a) + packed + a.keys * (a.depth + a.value_depth),)


@op(
    f"{INPUTS} grad[n queries heads value_depth] -> query_grad[n queries heads depth] key_grad[n keys key_heads depth]"
    " value_grad[n keys key_heads value_depth] | scratch[threads scratch_size]",
    SETTINGS,
    lambda a: _fits(a),
    _backward_scratch,
)
def attention_gradient(a: Arguments) -> None:
    in_parallel(_backward, a.n * a.key_heads, a.threads, a)
