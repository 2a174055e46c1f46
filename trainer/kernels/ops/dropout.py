"""Dropout's mask: the very one that TensorFlow's uniform draw from the same key and counter gives."""

import numpy as np

from trainer.kernels.base.native import Arguments, Pointer, address, ceil_div, inline, jit, pointer_at, share
from trainer.kernels.base.op import op
from trainer.kernels.base.threads import in_parallel, task_count
from trainer.kernels.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

CALLS = 256  # of the generator at a time, each of which gives four words
MANTISSA = 2**23
u32, u64 = np.uint32, np.uint64


@inline
def _halves(wide: int) -> tuple:
    return u32(wide), u32(u64(wide) >> u64(32))


@inline
def _round(words: tuple, keys: tuple) -> tuple:
    first_low, first_high = _halves(u64(words[0]) * u64(MULTIPLIERS[0]))
    third_low, third_high = _halves(u64(words[2]) * u64(MULTIPLIERS[1]))
    return u32(third_high ^ words[1] ^ keys[0]), third_low, u32(first_high ^ words[3] ^ keys[1]), first_low


@jit
def _draw(words: Pointer, key: int, low: int, high: int) -> None:
    """In plain loops over four rows of words, which LLVM turns into vector instructions."""
    for i in range(CALLS):
        count = u64(low + u64(i))
        words[i], words[CALLS + i] = _halves(count)
        words[2 * CALLS + i], words[3 * CALLS + i] = _halves(u64(high + u64(count < low)))
    keys = _halves(key)
    for _ in range(ROUNDS // 2):
        later = u32(keys[0] + KEY_STEPS[0]), u32(keys[1] + KEY_STEPS[1])
        for i in range(CALLS):
            once = _round((words[i], words[CALLS + i], words[2 * CALLS + i], words[3 * CALLS + i]), keys)
            words[i], words[CALLS + i], words[2 * CALLS + i], words[3 * CALLS + i] = _round(once, later)
        keys = u32(later[0] + KEY_STEPS[0]), u32(later[1] + KEY_STEPS[1])


@inline
def _keeps(word: int, least: int) -> int:
    return int(u32(word & (MANTISSA - 1)) >= least)


@inline
def _tasks(a: Arguments) -> int:
    return task_count(4 * a.size, a.threads)


@jit
def _make_mask(a: Arguments, task: int, thread: int) -> None:
    first, end = share(ceil_div(a.size, 4 * CALLS), task, _tasks(a))
    words = a.words + thread * a.word_count
    least = u32(np.ceil(min(max(a.rate[0], 0.0), 1.0) * MANTISSA))
    for block in range(first, end):
        low = u64(a.counter[0] + u64(block * CALLS))
        _draw(words, a.key[0], low, u64(a.counter[1] + u64(low < a.counter[0])))
        flags = words + 4 * CALLS
        for i in range(CALLS):
            low_half = _keeps(words[i], least) | _keeps(words[CALLS + i], least) << 8
            flags[i] = low_half | _keeps(words[2 * CALLS + i], least) << 16 | _keeps(words[3 * CALLS + i], least) << 24
        kept, drawn = a.kept + block * 4 * CALLS, pointer_at(address(flags), np.uint8)
        for i in range(min(4 * CALLS, a.size - block * 4 * CALLS)):
            kept[i] = drawn[i]


@op(
    "key[keys]:uint64 counter[counters]:uint64 rate[] -> kept[size]:bool | words[threads word_count]:uint32",
    "size",
    lambda a: a.keys == 1 and a.counters == 2,
    lambda a: (5 * CALLS,),
)
def dropout_mask(a: Arguments) -> None:
    in_parallel(_make_mask, _tasks(a), a.threads, a)
