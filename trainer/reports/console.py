"""The header, progress and closing lines of a run, on the terminal and in its log."""

import importlib.util
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trainer.aliases import Record
from trainer.engine.observers import Observer, Snapshot
from trainer.engine.program import Block
from trainer.engine.progress import Logs
from trainer.reports import text

# Without a terminal there is no bar, so a long epoch gets a line now and then.
PLAIN_LINE_SECONDS = 30
MAX_RECOMPILE_LINES = 10


def metrics_line(logs: Logs) -> str:
    return "  ".join(f"{name} {text.number(value)}" for name, value in logs.items() if isinstance(value, float))


class Logger:
    """`verbose` is Keras's: 0 is silent, 1 has a bar, 2 has a line per epoch. The log gets every line regardless."""

    def __init__(self, verbose: int, log_file: Path | None = None) -> None:
        self.verbose, self.log_file = verbose, log_file
        self.console = text.console()

    def info(self, line: RenderableType) -> None:
        if self.verbose:
            self.console.print(line, soft_wrap=isinstance(line, str))
        self.to_file(line)

    def warn(self, text: str) -> None:
        """For what the user must hear, also when the run is silent."""
        self.info(f"note     {text}")
        if not self.verbose:
            warnings.warn(text, stacklevel=1)

    def to_file(self, line: RenderableType) -> None:
        if self.log_file:
            with self.log_file.open("a", encoding="utf-8") as log:
                # In a notebook, Rich would show the line there and leave the file empty.
                plain: Record = {"markup": False, "emoji": False, "force_jupyter": False, "force_terminal": False}
                text.Console(file=log, width=text.LOG_WIDTH, **plain).print(line, soft_wrap=True)


class ConsoleReport(Observer):
    """A bar or a line for each epoch, and a line for each late compile."""

    def __init__(self, snapshot: Callable[[], Snapshot], logger: Logger) -> None:
        self._snapshot, self._logger = snapshot, logger
        self._bar: Progress | None = None
        self._compiles = 0

    def on_begin(self) -> None:
        console = self._logger.console
        can_redraw = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
        if self._logger.verbose == 1 and can_redraw:
            columns = (TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn())
            logs = TextColumn("{task.fields[logs]}", markup=False)
            # Drawn between blocks only, so that no thread takes time from a step.
            self._bar = Progress(
                *columns, TimeRemainingColumn(), logs, console=console, transient=True, auto_refresh=False
            )
            self._task = self._bar.add_task("", logs="")
            self._bar.start()

    def on_epoch_begin(self) -> None:
        run = self._snapshot()
        self._epoch = f"epoch {run.progress.epoch + 1}" + (f"/{run.length.epochs}" if run.length.epochs else "")
        self._began = self._spoke = self._drawn = time.monotonic()
        if self._bar:
            self._bar.reset(self._task, description=self._epoch, total=run.steps_per_epoch)

    def after_block(self, block: Block) -> None:
        run, now = self._snapshot(), time.monotonic()
        progress = run.progress
        self._compiles += bool(block.compiled) and not run.plan.run_eagerly
        if block.compiled and 1 < self._compiles <= MAX_RECOMPILE_LINES + 1:
            causes = "; ".join(block.compiled[:3]) + (" and more" if len(block.compiled) > 3 else "")
            self._logger.info(f"recompiled by step {progress.step} in {block.seconds:.2f} s for {causes}")
            if self._compiles > MAX_RECOMPILE_LINES:
                self._logger.info("Shapes keep changing. Pad them to a few sizes, or use compile=graph.")
        if self._bar and now - self._drawn > 0.1:
            self._drawn = now
            self._bar.update(self._task, completed=progress.step_in_epoch, logs=metrics_line(run.logs()))
            self._bar.refresh()
        elif not self._bar and self._logger.verbose != 2 and now - self._spoke > PLAIN_LINE_SECONDS:
            self._spoke = now
            self._logger.info(f"{self._epoch}  step {progress.step_in_epoch}  {metrics_line(run.logs())}")

    def on_epoch_end(self, logs: Logs) -> None:
        self._logger.info(f"{self._epoch}  {time.monotonic() - self._began:.1f} s  {metrics_line(logs)}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
