"""The wording of a run's header and ending."""

from collections.abc import Iterator

from trainer.compilation.legality import MIXED_ON_GPU
from trainer.config.schema import Config
from trainer.config.targets import short_name
from trainer.devices import cudnn
from trainer.engine.observers import Snapshot
from trainer.reports import summary, text
from trainer.reports.compare import break_even
from trainer.reports.console import metrics_line
from trainer.storage.run_folder import RunFolder
from trainer.tuning.standings import Standings
from trainer.tuning.trials import Trial

TRIAL_COLUMNS = ("plan", "compile s", "step ms", "speed-up", "deviation", "break-even steps", "verdict")


def header(
    config: Config,
    run: Snapshot,
    data_lines: dict[str, str],
    standings: Standings,
    with_batch_hooks: list[str],
    folder: RunFolder | None,
    resumed: bool,
) -> Iterator[str]:
    plan, ran = run.plan, summary.effective(run)
    parameters = sum(weight.shape.num_elements() for weight in run.model.weights)
    steps = run.steps_per_epoch
    batches = [f"batches of {ran['batch_size']}", f"{steps:,} an epoch" if steps else ""]
    batches.append(f"an update every {run.accumulation}" if run.accumulation > 1 else "")
    rewrites = f"rewrites {' '.join(plan.rewrites)}" if plan.rewrites else ""
    pinned = f"{plan.steps_per_execution} steps per execution" if plan.steps_per_execution else ""
    yield from (f"{label:8} {line}" for label, line in data_lines.items())
    yield f"model    {run.model.name}, {parameters:,} parameters{_optimizer(config, run)}"
    yield f"data     {', '.join(filter(None, batches))}"
    choices = [plan.mode, ran["precision"], rewrites, "kernels" * plan.kernels, *plan.savings.labels(), pinned]
    yield f"plan     {', '.join(filter(None, choices))} ({standings.how})"
    yield f"devices  {', '.join(run.devices.labels)}"
    if folder:
        yield f"run      {folder.path}" + (f", resumed from step {run.progress.step}" if resumed else "")
    notes = list(run.devices.notes)
    if config.compile.precision == MIXED_ON_GPU and notes and notes[-1].startswith("This machine has no GPU"):
        notes[-1] = f"This machine has no GPU, so this is {plan.mode} on the CPU, in {ran['precision']}."
    if run.devices.kind == "GPU" and cudnn.layers_of(run.model) and not (plan.model_in_xla or ran["cudnn_rnn"]):
        notes.append("cuDNN does not run on this GPU, so recurrent layers take Keras's generic loop.")
    notes += standings.notes
    if standings.how == "guessed" and not standings.closed:
        notes.append("Faster plans are tried as the run goes on, in a tenth of its time at most.")
    if with_batch_hooks:
        notes.append(f"{', '.join(with_batch_hooks)} has batch hooks, so each step is a call of its own.")
    if config.profile.enabled and not folder:
        notes.append("There is no run_dir to write a profile to, so none is taken.")
    yield from (f"note     {note}" for note in notes)


def _optimizer(config: Config, run: Snapshot) -> str:
    optimizer = getattr(run.optimizer, "inner_optimizer", run.optimizer)
    if optimizer is None or not hasattr(optimizer, "learning_rate"):
        return ""
    rate = f"learning rate {text.number(summary.learning_rate(run))}"
    if schedule := config.schedule.get("_target_"):
        rate = f"learning rate {text.number(config.optimizer.get('learning_rate'))} and schedule {short_name(schedule)}"
    return f"; optimizer {type(optimizer).__name__}, {rate}"


def closing(run: Snapshot, seconds: float, verdict: list[str], folder: RunFolder | None) -> Iterator[str]:
    timing = run.timing
    speed = f"compiling {run.compile_seconds:.1f} s"
    if timing.steps:
        step_ms, rate = text.number(timing.percentile(50)), text.number(timing.examples_per_second)
        speed = f"{step_ms} ms a step, {rate} examples/s, {speed}"
    yield f"finished {run.progress.step:,} steps in {seconds:.1f} s: {speed}"
    yield f"metrics  {metrics_line(run.progress.logs)}"
    yield from verdict
    yield from (f"note     {note}" for note in _bottlenecks(run))
    if folder:
        yield f"see      tensorboard --logdir {folder.quoted}"


def _bottlenecks(run: Snapshot) -> Iterator[str]:
    laps, seconds = run.timing.laps, run.timing.seconds
    if laps.get("input", 0) > 0.25 * seconds:
        share = laps["input"] / seconds
        yield f"The run is input-bound: steps waited {share:.0%} of their time for data. Prefetch or cache it."
    labels = run.devices.labels
    compute = {label: laps[name] for index, label in enumerate(labels) if (name := f"compute/{index}") in laps}
    if len(compute) > 1:
        slowest, fastest = max(compute, key=compute.__getitem__), min(compute.values())
        if compute[slowest] - fastest > 0.4 * seconds:
            yield f"{slowest} straggles: it computes {compute[slowest] / fastest:.1f} times as long as the fastest."


def dropped(run: Snapshot) -> str:
    more = f", and {len(run.dropped) - 3} more" if len(run.dropped) > 3 else ""
    return f"Under this plan XLA loses {'; '.join(run.dropped[:3])}{more}. compile=auto or compile=graph loses nothing."


def divergence(run: Snapshot, only_compiled: bool) -> str:
    cause = "Gradients overflowed at every loss scale" if run.scales_loss else "Training diverged"
    kept = " The weights are those of the step before." if run.weights_are_finite() else ""
    remedy = "Lower the learning rate, set global_clipnorm on the optimizer, or look for NaN in the data."
    if only_compiled:
        precision = f" in its own precision, where {run.plan.precision} may overflow" if run.plan.precision else ""
        remedy = (
            f"The same batch is finite when the model runs eagerly{precision}. A compiler may reorder arithmetic, so "
            "that 1 - p + 1e-10 becomes (1 + 1e-10) - p, which can be 0. Clip such a value in place of adding to it, "
            "or use compile=eager."
        )
    if run.plan.model_in_xla and run.plan.loop_limit:
        remedy += " Under XLA, a loop that is longer than compile.loop_limit also ends so."
    return f"{cause}: the loss or its gradients were not finite at step {run.progress.step}.{kept} {remedy}"


def trial_rows(trials: list[Trial]) -> list[list[object]]:
    timed = [trial for trial in trials if trial.step_ms]
    base = timed[0] if timed else None
    rows: list[list[object]] = []
    for trial in trials:
        speedup = even = None
        if base and base.step_ms and trial.step_ms:
            speedup = base.step_ms / trial.step_ms
            even = break_even(base.compile_seconds or 0, base.step_ms, trial.compile_seconds or 0, trial.step_ms)
        rows.append([trial.label, trial.compile_seconds, trial.step_ms, speedup, trial.deviation, even, trial.outcome])
    return rows


def memory_table(by_plan: dict[str, dict[str, int]]) -> tuple[list[str], list[list[object]]]:
    columns = ["plan", *(f"{part} MB" for part in next(iter(by_plan.values()), {}))]
    return columns, [[plan, *parts.values()] for plan, parts in by_plan.items()]


def trials_markdown(trials: list[Trial]) -> str:
    return text.markdown(TRIAL_COLUMNS, trial_rows(trials))
