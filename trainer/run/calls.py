"""Which call of `fit` this is, in a folder that a script may train in several times, and may run through again.

A checkpoint's record lists the calls so far. A model in memory carries a mark of the last call that trained it.
"""

import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer.aliases import Record
from trainer.config.schema import Config
from trainer.devices import Devices
from trainer.engine import identity
from trainer.engine.progress import Progress, RunLength
from trainer.errors import BadInput
from trainer.run import description
from trainer.run.job import Job
from trainer.storage import checkpoints
from trainer.storage.checkpoints import Checkpoint
from trainer.storage.run_folder import RunFolder

_MARK = "_trainer_run"


@dataclass
class Call:
    """What identifies one."""

    described: Record
    weights: str | None = None  # that it started from, once they are built
    first_batch: str | None = None  # of a stream


@dataclass
class Mark:
    run: str
    call: int
    step: int
    left_as: Record | None  # by a call that did not finish


@dataclass
class Place:
    """Where a call stands in its folder."""

    call: Call
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    earlier: list[Call] = field(default_factory=list)
    checkpoint: Checkpoint | None = None  # to resume
    first_step: int = 0  # of a call that goes on from the model in memory
    is_past: bool = False  # later calls have trained in the folder, so this one leaves it as it is
    must_start_as: Call | None = None  # for a finished run to be handed back
    follows: Path | None = None  # the last checkpoint of the call before, which has yet to be put aside
    damaged: list[Path] = field(default_factory=list)

    def record(self) -> Record:
        return {"run": self.run, "calls": [asdict(call) for call in (*self.earlier, self.call)]}


def find(config: Config, job: Job, folder: RunFolder, devices: Devices) -> Place:
    """Raises if the folder holds another run."""
    now = Call(**devices.from_chief(asdict(_as_it_stands(config, job))))
    newest = checkpoints.load_newest(folder.checkpoints)
    if not devices.agree(newest and newest.record["progress"]["step"]):
        raise BadInput("The workers see different checkpoints. Put run_dir on a file system that they share.")
    if newest is None:
        return Place(now)
    record, summary = newest.record, devices.from_chief(folder.summary())
    # The first release described its one call in the record's identity.
    calls = [Call(**one) for one in record.get("calls", [{"described": record["identity"]}])]
    run, mark, last = record.get("run", ""), vars(job.model).get(_MARK), len(calls) - 1
    mark = mark if mark and mark.run == run else None
    is_retry = bool(mark and mark.left_as == asdict(now))
    if mark:
        index = mark.call + (not is_retry)
    else:
        was_loaded = now.weights and now.weights != calls[0].weights and now.weights == summary.get("final_weights")
        index = last + 1 if was_loaded and not config.model else 0
    if index > last:
        step = max(record["progress"]["step"], mark.step if mark else 0)
        return Place(
            now, run, calls, first_step=step, follows=newest.path if has_ended(record) else None, damaged=newest.damaged
        )
    if not is_retry and (part := description.difference(calls[index].described, now.described)):
        raise another(part, folder)
    checkpoint = newest if index == last else checkpoints.load_newest(checkpoints.of_call(folder.checkpoints, index))
    place = Place(calls[index], run, calls[:index], checkpoint, is_past=index < last, damaged=newest.damaged)
    if checkpoint:
        _check_length(checkpoint.record, job.length, place.is_past, folder)
    is_handed_back = place.is_past or has_ended(record, job.length)
    if is_handed_back and summary["status"] == "finished" and not (mark or config.model):
        place.must_start_as = now
    return place


def _as_it_stands(config: Config, job: Job) -> Call:
    is_built = job.model.built and job.model.weights and not config.model
    return Call(description.of_call(config, job), identity.of_weights(job.model) if is_built else None)


def has_ended(record: Record, length: RunLength | None = None) -> bool:
    """By its own length, or by this one."""
    progress, own = Progress(**record["progress"]), RunLength(*record["length"])
    length = length or own
    return length.is_reached(progress) or (
        progress.stopped_early and (length.epochs, length.steps) == (own.epochs, own.steps)
    )


def _check_length(record: Record, length: RunLength, is_past: bool, folder: RunFolder) -> None:
    progress = Progress(**record["progress"])
    if is_past and record["length"] != [length.epochs, length.steps]:
        raise another("number of epochs", folder)
    is_beyond = length.steps_left(progress) < 0 or (length.epochs is not None and progress.epoch > length.epochs)
    if is_beyond and record["length"] != [length.epochs, length.steps]:
        raise BadInput(
            f"{folder.path} has trained for {progress.epoch} epochs, or {progress.step - progress.first_step} steps, "
            "which is more than is asked for now. Ask for at least that, or choose another run_dir."
        )


def check_start(place: Place, now: Call, folder: RunFolder) -> None:
    then = place.call
    if then.weights and now.weights and then.weights != now.weights:
        raise BadInput(
            f"{folder.path} holds a finished run that started from other weights. Choose another run_dir, "
            "or load its model.keras."
        )
    if then.first_batch and now.first_batch and then.first_batch != now.first_batch:
        raise another("first batch of data", folder)


def another(part: str, folder: RunFolder, changed_by_hooks: bool = False) -> BadInput:
    hint = " If a callback had changed it, have that callback do so again in on_train_begin." * changed_by_hooks
    return BadInput(f"{folder.path} holds a run with another {part}. Choose another run_dir.{hint}")


def leave_mark(config: Config, job: Job, place: Place, step: int, finished: bool) -> None:
    """A call that is tried again on a model that is just as it left it is the same call."""
    left_as = None if finished else asdict(_as_it_stands(config, job))
    vars(job.model)[_MARK] = Mark(place.run, len(place.earlier), step, left_as)
