"""The wording of a run's header and ending."""

from collections.abc import Iterator
from typing import Any

from trainer.config.schema import Config
from trainer.devices import cudnn
from trainer.engine.callbacks import Callbacks
from trainer.engine.loop import Loop
from trainer.reports import summary, text
from trainer.reports.compare import break_even
from trainer.reports.console import metrics_line
from trainer.storage.checkpoints import Checkpoint
from trainer.storage.run_folder import RunFolder

TRIAL_COLUMNS = ("plan", "compile s", "step ms", "speed-up", "deviation", "break-even steps", "verdict")


def header(
    config: Config,
    loop: Loop,
    choice: Any,
    callbacks: Callbacks,
    folder: RunFolder | None,
    checkpoint: Checkpoint | None,
) -> Iterator[str]:
    session, plan, ran = loop.session, loop.plan, summary.effective(loop)
    parameters = sum(weight.shape.num_elements() for weight in loop.model.weights)
    steps = loop.schedule.steps_per_epoch or loop.feed.steps
    batches = [f"batches of {ran['batch_size']}", f"{steps:,} an epoch" if steps else ""]
    batches.append(f"an update every {session.accumulation}" if session.accumulation > 1 else "")
    rewrites = f"rewrites {' '.join(plan.rewrites)}" if plan.rewrites else ""
    pinned = f"{plan.steps_per_execution} steps per execution" if plan.steps_per_execution else ""
    yield f"model    {loop.model.name}, {parameters:,} parameters"
    yield f"data     {', '.join(filter(None, batches))}"
    yield f"plan     {', '.join(filter(None, [plan.mode, ran['precision'], rewrites, pinned]))} ({choice.how})"
    yield f"devices  {', '.join(session.devices.labels)}"
    if folder:
        yield f"run      {folder.path}" + (f", resumed from step {loop.progress.step}" if checkpoint else "")
    notes = list(session.devices.notes)
    if config.compile.precision == "mixed_on_gpu" and notes and notes[-1].startswith("This machine has no GPU"):
        notes[-1] = f"This machine has no GPU, so this is {plan.mode} on the CPU, in {ran['precision']}."
    notes += (
        [f"The checkpoint {bad.name} is damaged; the one before it is used." for bad in checkpoint.damaged]
        if checkpoint
        else []
    )
    if session.devices.kind == "GPU" and cudnn.layers_of(loop.model) and not (plan.model_in_xla or ran["cudnn_rnn"]):
        notes.append("cuDNN does not run on this GPU, so recurrent layers take Keras's generic loop.")
    if callbacks.per_batch[True]:
        names = ", ".join(type(callback).__name__ for callback in callbacks.per_batch[True])
        notes.append(f"{names} has batch hooks, so each step is a call of its own.")
    if config.profile.enabled and not folder:
        notes.append("There is no run_dir to write a profile to, so none is taken.")
    yield from (f"note     {note}" for note in notes)


def closing(loop: Loop, seconds: float, folder: RunFolder | None) -> Iterator[str]:
    timing = loop.timing
    speed = f"compiling {timing.compile_seconds + loop.program.compile_seconds:.1f} s"
    if timing.steps:
        step_ms, rate = text.number(timing.percentile(50)), text.number(timing.examples_per_second)
        speed = f"{step_ms} ms a step, {rate} examples/s, {speed}"
    yield f"finished {loop.progress.step:,} steps in {seconds:.1f} s: {speed}"
    yield f"metrics  {metrics_line(loop.progress.logs)}"
    yield from (f"note     {note}" for note in _bottlenecks(loop))
    if folder:
        yield f"see      tensorboard --logdir {folder.quoted}"


def _bottlenecks(loop: Loop) -> Iterator[str]:
    laps, seconds = loop.timing.laps, loop.timing.seconds
    if laps.get("input", 0) > 0.25 * seconds:
        share = laps["input"] / seconds
        yield f"The run is input-bound: steps waited {share:.0%} of their time for data. Prefetch or cache it."
    labels = loop.session.devices.labels
    compute = {label: laps[name] for index, label in enumerate(labels) if (name := f"compute/{index}") in laps}
    if len(compute) > 1:
        slowest, fastest = max(compute, key=compute.__getitem__), min(compute.values())
        if compute[slowest] - fastest > 0.4 * seconds:
            yield f"{slowest} straggles: it computes {compute[slowest] / fastest:.1f} times as long as the fastest."


def divergence(loop: Loop) -> str:
    cause = "Gradients overflowed at every loss scale" if loop.program.step.update.scaled else "Training diverged"
    kept = " The weights are those of the step before." if loop.session.state.is_finite() else ""
    return (
        f"{cause}: the loss or its gradients were not finite at step {loop.progress.step}.{kept} "
        "Lower the learning rate, set global_clipnorm on the optimizer, or look for NaN in the data."
        + (
            " Under XLA or on a GPU, a label or token id out of range also ends so, as does a loop under XLA that is "
            "longer than compile.loop_limit."
            if loop.plan.model_in_xla or loop.session.devices.kind == "GPU"
            else ""
        )
    )


def how_to_resume(config: Config, folder: RunFolder) -> str:
    return f"Go on with: trainer resume {folder.quoted}" if config.model else "Run it again to go on."


def trial_rows(trials: list[Any]) -> list[list[Any]]:
    timed = [trial for trial in trials if trial.step_ms]
    base = timed[0] if timed else None
    rows = []
    for trial in trials:
        speedup = base.step_ms / trial.step_ms if base and trial.step_ms else None
        even = (
            base
            and trial.step_ms
            and break_even(base.compile_seconds, base.step_ms, trial.compile_seconds, trial.step_ms)
        )
        rows.append([trial.label, trial.compile_seconds, trial.step_ms, speedup, trial.deviation, even, trial.verdict])
    return rows


def trials_markdown(trials: list[Any]) -> str:
    return text.markdown(TRIAL_COLUMNS, trial_rows(trials))
