"""Child processes, for what TensorFlow allows once per process."""

import copyreg
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.context import SpawnProcess
from types import FrameType

import psutil

from trainer.cli.status import exit_status
from trainer.errors import Interrupted

# A launcher's worker sends it back to the launching process.
copyreg.pickle(Interrupted, lambda error: (Interrupted, (str(error), error.signal)))


def _child(environment: dict[str, str], function: Callable[..., int], arguments: tuple) -> None:
    os.environ.update(environment)
    # The terminal's Ctrl-C would arrive here twice: once itself, and once passed on by the parent.
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    _die_with_parent()
    sys.exit(exit_status(lambda: function(*arguments)))


def _die_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _on_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def stopping_jobs_first() -> AbstractContextManager[None]:
    """For jobs under a launcher's workers. On a signal, the launcher would kill them unsaved, or leave them running."""

    def stop(number: int, _frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait
        jobs = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == process.pid:  # as `_child` has made it
                    process.terminate()  # and not SIGINT, of which a second ends a job at once
                    jobs.append(process)
        psutil.wait_procs(jobs)
        raise Interrupted("Stopped.", number)

    return _on_signals(stop)


def _run(environments: list[dict[str, str]], function: Callable[..., int], arguments: tuple) -> int:
    context = multiprocessing.get_context("spawn")
    children = [context.Process(target=_child, args=(one, function, arguments)) for one in environments]
    received = []

    def pass_on(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        for child in children:
            if child.pid and child.is_alive():
                os.kill(child.pid, number)

    with ExitStack() as stack:
        stack.enter_context(_on_signals(pass_on))
        # A child is told this process's start method. In joblib's workers that is one which only joblib knows.
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        multiprocessing.set_start_method("spawn", force=True)
        for child in children:
            child.start()
        _wait_for(children)
    if received:
        raise Interrupted("Stopped.", received[0])
    return next((code if code > 0 else 128 - code for child in children if (code := child.exitcode)), 0)


def _wait_for(children: list[SpawnProcess]) -> None:
    """When a worker fails, the others' watchdogs end them. A frozen one has no watchdog running, so it is killed."""
    while running := [child for child in children if child.is_alive()]:
        multiprocessing.connection.wait([child.sentinel for child in running], timeout=1)
        for child in running if any(one.exitcode for one in children) else ():
            if child.is_alive() and psutil.Process(child.pid).status() == psutil.STATUS_STOPPED:
                child.kill()


def run_in_child(function: Callable[..., int], *arguments: object) -> int:
    return _run([{}], function, arguments)


def run_local_workers(count: int, function: Callable[..., int], *arguments: object) -> int:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(count)]
    # Workers on one machine would fight over its GPUs.
    return _run([{"TF_CONFIG": json.dumps(task), "CUDA_VISIBLE_DEVICES": "-1"} for task in tasks], function, arguments)
