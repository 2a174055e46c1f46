"""The one way to spread work over threads.

The thread that TensorFlow runs an op on posts a job, and takes its tasks one by one. Workers that are free join in.
It never waits for a worker to arrive, so a core that TensorFlow is using costs nothing but its help.

A job's tasks are cut into ranges, and each core starts on the same range in every job. Tasks are numbered along their
data, so a core mostly reads what it has written itself. Fetching from another core's cache can take 250 ns a line.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trainer.kernels.base.native import (
    INTEGERS,
    Pointer,
    Typed,
    address,
    ceil_div,
    exported,
    inline,
    jit,
    pointer_at,
    share,
    stack,
)
from trainer.kernels.base.vectors import LANES

SPIN_NANOSECONDS = 300_000  # that a worker stays awake after a job, to bridge the gap to the next op
LEAST_WORK = 30_000  # in floats that are read or written; a smaller job is done before a worker has its data

# The board is what all threads share. TensorFlow runs several ops at once, so it has a slot for each of eight jobs.
OWNED, JOB, VISITORS, SLOT = 0, 1, 2, 16
WORKERS = 8 * SLOT  # the first of a linked list
RUNNING_OPS, BUSY_TIME, BOARD_LENGTH = 9 * SLOT, 9 * SLOT + 1, 10 * SLOT
ASLEEP, OWN_CORE, NEXT_WORKER, SEMAPHORE, WORKER_LENGTH = 0, 1, 2, 4, 16
# A job is on the stack of the thread that posts it.
FUNCTION, CLOSURE, TASKS, THREADS, CORE, NEXT_THREAD, FLOAT_MODE = range(7)
MOST_RANGES, TAKEN = 32, 32  # how many tasks of each range are taken, a slot apart
JOB_LENGTH = TAKEN + MOST_RANGES * SLOT

MONOTONIC = 1

_INT64 = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_INT64] * 3)
_yield = types.ExternalFunction("sched_yield", types.int32())
_core = types.ExternalFunction("sched_getcpu", types.int32())
_clock = types.ExternalFunction("clock_gettime", types.int32(types.int32, INTEGERS))
_get_float_mode, _set_float_mode = (types.ExternalFunction(n, types.int32(INTEGERS)) for n in ("fegetenv", "fesetenv"))
_sleep, _wake = (types.ExternalFunction(name, types.int32(INTEGERS)) for name in ("sem_wait", "sem_post"))
_sem_init = types.ExternalFunction("sem_init", types.int32(INTEGERS, types.int32, types.int32))


@intrinsic
def _board(_: Typed) -> Typed:
    def generate(_: Typed, builder: Typed, *unused: Typed) -> Typed:
        kind = ir.ArrayType(_INT64, BOARD_LENGTH)
        if (board := builder.module.globals.get("board")) is None:
            board = ir.GlobalVariable(builder.module, kind, "board")
            board.linkage, board.initializer, board.align = "weak", kind(None), 128
        return builder.bitcast(board, _INT64.as_pointer())

    return INTEGERS(), generate


def _atomic(operation: str) -> Typed:
    """Returns the value before."""

    @intrinsic
    def apply(_: Typed, place: Typed, value: Typed) -> Typed:
        return types.int64(place, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
            operation, *values, "seq_cst"
        )

    return apply


_add, _swap = _atomic("add"), _atomic("xchg")


@intrinsic
def _peek(_: Typed, place: Typed) -> Typed:
    return types.int64(place), lambda _, builder, __, values: builder.load_atomic(values[0], "seq_cst", 8)


@intrinsic
def _run_task(_: Typed, function: Typed, closure: Typed, task: Typed, thread: Typed) -> Typed:
    def generate(_: Typed, builder: Typed, __: Typed, values: Typed) -> None:
        builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])

    return types.void(*[types.int64] * 4), generate


@inline
def _now() -> int:
    time = stack(2)
    _clock(MONOTONIC, time)
    return time[0] * 10**9 + time[1]


@inline
def count_op(change: int) -> None:
    """With 1 as an op starts, and -1 as it ends."""
    if _add(_board() + RUNNING_OPS, change) == (change < 0):
        _add(_board() + BUSY_TIME, -change * _now())


@exported(types.int64())
def busy_nanoseconds() -> int:
    """During which any op has run. It is right only while none does."""
    return _peek(_board() + BUSY_TIME)


@jit
def _post(job: Pointer) -> Pointer:
    """Returns its slot, which is null if none is free."""
    board = _board()
    # TensorFlow flushes tiny numbers to zero, and a task must give the same bits on any thread.
    _get_float_mode(job + FLOAT_MODE)
    job[NEXT_THREAD] = 1
    for place in range(0, WORKERS, SLOT):
        if not _swap(board + place + OWNED, 1):
            _swap(board + place + JOB, address(job))
            worker = pointer_at(_peek(board + WORKERS), types.int64)
            while address(worker):
                if worker[OWN_CORE] != job[CORE] and _peek(worker + ASLEEP) and _swap(worker + ASLEEP, 0):
                    _wake(worker + SEMAPHORE)
                worker = pointer_at(_peek(worker + NEXT_WORKER), types.int64)
            return board + place
    return pointer_at(0, types.int64)


@inline
def _ranges(job: Pointer) -> int:
    return min(job[TASKS], job[THREADS], MOST_RANGES)


@jit
def _take_tasks(job: Pointer, thread: int, core: int) -> None:
    """Those of the core's own range, and then what is left of the others."""
    function, closure, tasks, ranges = job[FUNCTION], job[CLOSURE], job[TASKS], _ranges(job)
    for turn in range(ranges):
        place = (core + turn) % ranges
        (first, end), taken = share(tasks, place, ranges), job + TAKEN + place * SLOT
        task = first + _add(taken, 1)
        while task < end:
            _run_task(function, closure, task, thread)
            task = first + _add(taken, 1)


@exported(types.void(*[types.int64] * 4))
def run_job(function: int, closure: int, tasks: int, threads: int) -> None:
    job = stack(JOB_LENGTH)
    job[FUNCTION], job[CLOSURE], job[TASKS], job[THREADS], job[CORE] = function, closure, tasks, threads, _core()
    for place in range(_ranges(job)):
        job[TAKEN + place * SLOT] = 0
    slot = _post(job) if min(tasks, threads) > 1 else pointer_at(0, types.int64)
    _take_tasks(job, 0, job[CORE])
    if address(slot):
        _swap(slot + JOB, 0)
        while _peek(slot + VISITORS):
            _yield()
        _swap(slot + OWNED, 0)


@jit
def _visit(slot: Pointer, core: int) -> bool:
    """Returns whether this worker is of use to the job, which stays where it is for as long as it has a visitor."""
    _add(slot + VISITORS, 1)
    job, is_of_use = pointer_at(_peek(slot + JOB), types.int64), True
    if address(job):
        thread = job[THREADS] if job[CORE] == core else _add(job + NEXT_THREAD, 1)
        is_of_use = thread < job[THREADS]
        if is_of_use:
            _set_float_mode(job + FLOAT_MODE)
            _take_tasks(job, thread, _core())
            _swap(slot + JOB, 0)
    _add(slot + VISITORS, -1)
    return is_of_use


@jit
def _help_while_there_is_work(core: int) -> None:
    board, last_job = _board(), _now()
    while 0 <= _now() - last_job < SPIN_NANOSECONDS:
        for place in range(0, WORKERS, SLOT):
            if _peek(board + place + JOB):
                if not _visit(board + place, core):
                    return
                last_job = _now()
        _yield()


@exported(types.void(types.int64))
def serve(core: int) -> None:
    """A worker's whole life, bound to this core or, with -1, to none."""
    worker = stack(WORKER_LENGTH)
    worker[ASLEEP], worker[OWN_CORE], worker[NEXT_WORKER] = 0, core, 0
    _sem_init(worker + SEMAPHORE, 0, 0)
    worker[NEXT_WORKER] = _swap(_board() + WORKERS, address(worker))
    while True:
        _help_while_there_is_work(core)
        _swap(worker + ASLEEP, 1)  # if it misses a job just now, the next one wakes it
        _sleep(worker + SEMAPHORE)


@intrinsic
def in_parallel(typing: Typed, task: Typed, count: Typed, threads: Typed, shared: Typed) -> Typed:
    """Calls `task(shared, number, thread)` for each number below `count`, in any order.

    No two tasks that run at once have the same `thread`, which is below `threads`.
    """
    called = task.get_call_type(typing, (shared, types.int64, types.int64), {})
    compiled = task.dispatcher.overloads[called.args]

    def generate(context: Typed, builder: Typed, _: Typed, values: Typed) -> None:
        context.add_linking_libs([compiled.library])
        closure = cgutils.alloca_once_value(builder, values[3])
        entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        inside = ir.IRBuilder(entry.append_basic_block())
        given = inside.load(inside.inttoptr(entry.args[0], closure.type))
        context.call_internal_no_propagate(inside, compiled.fndesc, called, [given, *entry.args[1:]])
        inside.ret_void()
        start = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [_INT64] * 4), run_job.symbol
        )
        builder.call(start, [builder.ptrtoint(entry, _INT64), builder.ptrtoint(closure, _INT64), *values[1:3]])

    return types.void(task, types.int64, types.int64, shared), generate


@inline
def task_count(floats: int, threads: int) -> int:
    """For a pass over memory. Several for each thread even out a thread that starts late."""
    return max(min(floats // LEAST_WORK, 4 * threads), 1)


@inline
def share_of_vectors(floats: int, task: int, tasks: int) -> tuple[int, int]:
    """Where a task's floats start and end. Only the last vector of all may be short."""
    first, end = share(ceil_div(floats, LANES), task, tasks)
    return first * LANES, min(end * LANES, floats)
