"""Runs each kernel again on copies of its tensors that touch unreadable memory, so a stray access ends the process."""

import ctypes
import mmap

import numpy as np
import tensorflow as tf

from trainer.kernels import bridge

ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def guarded(array, at_end):
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def replay(signature, inputs, settings, outputs, at_end):
    """Outputs and scratch memory start as NaN, which shows if a kernel reads them or leaves them."""
    unset = [np.full(one.nbytes, 255, np.uint8).view(one.dtype).reshape(one.shape) for one in outputs]
    tensors = [guarded(one, at_end) for one in (*inputs, *unset)]
    sizes, addresses = dict(zip(signature.settings, settings, strict=True)), [one.ctypes.data for one in tensors]
    for place, (declared, given) in enumerate(zip(signature.inputs, inputs, strict=True)):
        if declared.optional and given.shape == (0,):
            addresses[place] = 0
        else:
            sizes |= zip(declared.axes, given.shape, strict=True)
    slots = np.array([*addresses, *(sizes.get(name, -1) for name in signature.sizes), 0], np.int64)
    assert ENTRY(bridge.library().address(f"measure_{signature.name}"))(slots.ctypes.data)
    ENTRY(bridge.library().address(f"run_{signature.name}"))(slots.ctypes.data)
    return tensors[len(inputs) :]


def guard_every_op(monkeypatch):
    raw = bridge.Op.raw

    def also_guarded(op, *tensors):
        outputs = raw(op, *tensors)
        if tf.executing_eagerly():
            *inputs, settings = (np.asarray(one) for one in tensors)
            for at_end in (False, True):
                again = replay(op.signature, inputs, settings, [np.asarray(one) for one in outputs], at_end)
                for _, ours, first in zip(op.signature.results, again, outputs, strict=False):
                    # The same bits, but that TensorFlow's threads flush tiny numbers to zero.
                    np.testing.assert_allclose(ours, first, rtol=0, atol=1e-30)
        return outputs

    monkeypatch.setattr(bridge.Op, "raw", also_guarded)
