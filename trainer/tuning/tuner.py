"""Finding the fastest plan while the model trains. No step is rolled back, and none is run twice."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from trainer.aliases import Record
from trainer.compilation import rewrites
from trainer.compilation.plan import Plan, Savings
from trainer.config.schema import Config
from trainer.devices import freed_memory, memory
from trainer.engine import identity, probe
from trainer.engine.blocks import Planner
from trainer.engine.prepared import Prepared
from trainer.engine.program import Block, Program, Reader
from trainer.feeds import ArrayFeed, Feed
from trainer.kernels import bridge
from trainer.kernels.library import BuildFailed
from trainer.tuning import cache
from trainer.tuning.checking import Checker
from trainer.tuning.duel import Duel
from trainer.tuning.kernel_pacing import KernelPacing
from trainer.tuning.layer_check import check_layers
from trainer.tuning.opening import left_as_written, open_standings
from trainer.tuning.standings import Standings
from trainer.tuning.trials import Trial, Verdict

STEPS_LOST_IN_A_TRIAL = 6  # to the two rehearsals, the check of the layers, and turns that may be slower
EVALUATION_COST = 0.4  # of compiling, against a train step's
KERNELS_START_COST = 0.5  # seconds, of loading LLVM and starting the process that compiles
LIKELY_GAIN = 0.3  # of the leader over the plainest plan
LATER_KEYS = ("kernels", "memory_limit_mb", *vars(Savings()))
CHANGED = "No other plan is tried, since the model has changed without a new compile, which a new trace would take up."
NO_ROOM = "Further plans are left to a later run or trainer tune, so that tuning adds at most a fifth to the memory."


class Tuner(Planner):
    """Lets one challenger at a time duel with the leader, whenever a tenth of the time so far can pay for it.

    Every worker runs one, and all decisions rest on figures that they share.
    """

    def __init__(
        self,
        config: Config,
        ready: Prepared,
        resumed: Record | None = None,
        began: float | None = None,
        will_train: bool = True,
        stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._config, self._ready, self._stopped = config, ready, stopped
        self._began, self._agreed = began or time.monotonic(), ready.feed.devices.all_reduce_max
        # Checkpoints hold this digest, also those from before these keys.
        asked = {
            key: value for key, value in asdict(config.compile).items() if value is not None or key not in LATER_KEYS
        }
        self._asked = identity.digest([asked, ready.feed.devices.labels])
        kept, name = ready.session.standings, identity.digest([self._asked, identity.of_shapes(ready.feed)])
        plan = resumed["plan"] if resumed and resumed["asked"] == self._asked else None
        self.standings: Standings = kept.get(name) or open_standings(config, ready, plan, will_train)
        if will_train:
            kept[name] = self.standings
        super().__init__(ready.session, self.standings.leader.plan)
        freed_memory.set_scarce(self.standings.is_scarce)
        self.on_change: Callable[[str], None] = lambda line: None
        self._checker, self._pacing = Checker(ready), KernelPacing(self.standings)
        self._queue: list[Plan] | None = None
        self._steps = 0

    @property
    def rehearsal_seconds(self) -> float:
        return self.standings.opening_seconds + self.standings.spent

    def record(self) -> Record:
        return self.standings.record() | {"asked": self._asked}

    def block_seconds(self, training: bool) -> float:
        duel = self.standings.duel
        return duel.block_seconds if duel and training else super().block_seconds(training)

    def program_for(self, feed: Feed, reader: Reader, training: bool) -> Program:
        if training and not feed.next_is_short:
            self._settle_or_open_a_duel(reader)
            self._pacing.before_block(time.monotonic() - self._began)
            duel = self.standings.duel
            if duel and (program := self.session.program(duel.plan, feed)).is_warm(reader):
                return program
        program = self.session.program(self.plan, feed, training)
        if self.plan == self.standings.plainest or program.is_warm(reader):
            return program
        plainest = self.session.program(self.standings.plainest, feed, training)
        return program if self._extend_leader(program, plainest, feed, reader) else plainest

    def observe(self, program: Program, block: Block, short: bool) -> None:
        standings, training = self.standings, program.step.training
        trial = next((one for one in standings.trials.values() if one.plan.runs_as(program.plan)), None)
        if trial and training:
            trial.steps, self._steps = trial.steps + block.steps, self._steps + block.steps
        if standings.closed or not block.steps:
            return
        seconds, compiled = self._agreed(block.seconds), bool(self._agreed(bool(block.compiled)))
        is_plainest, duel = program.plan.runs_as(standings.plainest), standings.duel
        if is_plainest and not compiled and (short or not training):
            standings.waited[training] += seconds
        if short or not training or trial is None:
            return
        if trial.plan.kernels and not compiled:
            standings.block_seconds[trial.plan] += seconds
            standings.kernel_seconds[trial.plan] += self._agreed(block.kernel_seconds)
        if duel and trial.plan == duel.plan:
            leaders = block.steps * (duel.leader.step_ms or 0.0) / 1e3
            standings.spent += max(seconds - leaders, 0.0) if trial is duel.challenger or duel.is_cold else 0.0
            duel.note(block.steps, seconds, compiled)
            if duel.plan != trial.plan:
                duel.is_cold = bool(self._agreed(freed_memory.release_tensors()))
        elif compiled:
            trial.compile_seconds = trial.compile_seconds or seconds
        elif not duel:
            trial.step_ms = min(seconds / block.steps * 1e3, trial.step_ms or math.inf)

    def close(self, stopped_early: bool) -> None:
        standings = self.standings
        self._pacing.close()
        if standings.duel and standings.duel.winner:
            self._settle(standings.duel)
        standings.passed += time.monotonic() - self._began
        standings.steps += self._steps
        self._began, self._steps = time.monotonic(), 0
        if standings.how == "measured" or standings.favourite:
            self._remember(standings.steps if stopped_early else math.inf)

    def _settle_or_open_a_duel(self, reader: Reader) -> None:
        standings = self.standings
        if standings.duel and standings.duel.winner:
            self._settle(standings.duel)
        if standings.awaited and not (standings.closed or standings.duel):
            self._admit_once_compiled(standings.awaited, reader)
            return
        if standings.duel or standings.closed or self._queue == [] or not standings.leader.step_ms:
            return
        if self._queue is None and not standings.peaks and self._can_afford(KERNELS_START_COST):
            with self._spending():
                self._next_challenger()  # which has kernels compiled in the background, long before they can be tried
        if not self._can_afford(self._expected_cost()):
            return
        standings.peaks = standings.peaks or [self._agreed(memory.peak())]
        if not (plan := self._next_challenger()):
            return
        # A process that runs out of the host's memory is killed unasked.
        if self._agreed(not memory.can_double()):
            self._stop_trying("No other plan is tried, since memory is short.")
            return
        with self._spending():
            if self._traces_as_before():
                self._admit(Trial(plan), reader)

    def _admit_once_compiled(self, plan: Plan, reader: Reader) -> None:
        standings, is_ready = self.standings, self._has_kernels(plan)
        if is_ready is None or plan in standings.beaten_before:
            standings.awaited = None
        elif is_ready and standings.leader.step_ms and not self._agreed(self._stopped()):
            standings.awaited, standings.peaks = None, standings.peaks or [self._agreed(memory.peak())]
            with self._spending():
                if self._traces_as_before():
                    fewest = replace(standings.fewest_savings, micro_batches=plan.savings.micro_batches)
                    faster = replace(plan, savings=fewest)
                    is_too_large = self._agreed(bool(standings.lacks_memory_for(faster)))
                    self._admit(Trial(plan if is_too_large else faster), reader)

    def _next_challenger(self) -> Plan | None:
        standings = self.standings
        if self._queue is None:
            plans = self._ready.plans(self._config.compile, self.plan.savings).challengers(self.plan)
            self._queue = [*filter(None, [standings.favourite]), *plans]
        done = {*standings.trials, *standings.beaten_before}
        self._queue = [plan for plan in self._queue if plan not in done]
        if not all(map(standings.has_room_for, self._queue)):
            self._queue = list(filter(standings.has_room_for, self._queue))
            self._note(NO_ROOM)
        passed = self._agreed(time.monotonic() - self._began)
        for plan in (plan for plan in self._queue if not standings.puts_off(plan, passed)):
            if not plan.kernels or (is_ready := self._has_kernels(plan)):
                return plan
            # Other plans have their turn meanwhile, unless they would take memory that the kernels may make needless.
            if is_ready is not None and standings.peaks and not standings.xla_may_go_first():
                break
        return None

    def _has_kernels(self, plan: Plan) -> bool | None:
        """Whether they are compiled yet, or None if they never will be."""
        try:
            is_ready, has_failed = bridge.library().is_ready(rewrites.kernels_of(plan)), False
        except BuildFailed as failure:
            self._note(f"Our CPU kernels are not used, since they did not compile: {str(failure).splitlines()[-1]}")
            is_ready, has_failed = False, True
        return None if self._agreed(has_failed) else not self._agreed(not is_ready)

    def _expected_cost(self) -> float:
        standings = self.standings
        costs = {plan: trial.compile_seconds for plan, trial in standings.trials.items() if trial.compile_seconds}
        plain = costs.pop(standings.plainest, 0.0)
        # The most that a first challenger took on the benchmark's models. A small one mostly waits for XLA to load.
        first = min(3.5 * plain, 2 * plain + 2.0)
        return max(costs.values(), default=first) + STEPS_LOST_IN_A_TRIAL * (standings.leader.step_ms or 0.0) / 1e3

    def _can_afford(self, seconds: float) -> bool:
        return not self._agreed(
            self._stopped() or not self.standings.can_afford(seconds, time.monotonic() - self._began)
        )

    @contextmanager
    def _spending(self, on_opening: bool = False) -> Iterator[None]:
        """What the opening plan compiles, any other would have had to as well."""
        began = time.monotonic()
        yield
        seconds = self._agreed(time.monotonic() - began)
        if on_opening:
            self.standings.opening_seconds += seconds
        else:
            self.standings.spent += seconds

    def _traces_as_before(self) -> bool:
        if changed := self._agreed(not self.session.traces_as_before()):
            self.standings.model_changed = True
            self._stop_trying(CHANGED)
        return not changed

    def _stop_trying(self, reason: str) -> None:
        self.standings.closed = reason
        self._note(reason)

    def _note(self, line: str) -> None:
        if line not in self.standings.notes:
            self.standings.notes.append(line)
            self.on_change(f"note     {line}")

    def _admit(self, trial: Trial, reader: Reader) -> None:
        """Only a plan that has passed both checks trains."""
        standings, began = self.standings, time.monotonic()
        standings.trials[trial.plan] = trial
        with trial.out_on_error([]):
            if self._agreed(bool(reason := standings.lacks_memory_for(trial.plan))):
                trial.judge(Verdict.RULED_OUT, reason or "another worker lacks the memory")
        if not trial.is_running:
            return
        is_compiled = self.session.program(standings.plainest, self._ready.feed).is_warm(reader)
        reference = standings.plainest if is_compiled else self.plan
        with trial.out_on_error([]):
            for line in left_as_written(check_layers(self._ready, trial.plan)):
                self._note(line)
            self._checker.check(trial, reference)
        trial.compile_seconds = self._agreed(time.monotonic() - began)
        if trial.is_running:
            standings.duel = Duel(standings.leader, trial)
        else:
            self._after_a_trial()

    def _settle(self, duel: Duel) -> None:
        standings, self.standings.duel = self.standings, None
        loser = duel.leader if duel.winner is duel.challenger else duel.challenger
        loser.judge(Verdict.DROPPED, "no better than the leader")
        if loser is duel.leader:
            standings.leader, self.plan, self._queue = duel.challenger, duel.challenger.plan, None
            standings.pays_after = self._pays_after()
            self.on_change(f"plan     {self.plan} (measured)")
        if duel.challenger.plan == standings.favourite or loser is duel.leader:
            standings.favourite = None
        with self._spending():
            self._after_a_trial()

    def _pays_after(self) -> float:
        """For a run that starts on the leader, in place of the plainest plan."""
        leader, plainest = self.standings.leader, self.standings.trials.get(self.standings.plainest)
        if not (plainest and plainest.step_ms and leader.step_ms and plainest.step_ms > leader.step_ms):
            return 0.0 if leader is plainest else self.standings.pays_after
        dearer = max((leader.compile_seconds or 0.0) - (plainest.compile_seconds or 0.0), 0.0)
        return 1e3 * dearer / (plainest.step_ms - leader.step_ms)

    def _after_a_trial(self) -> None:
        self.standings.how = "measured"
        self.session.keep_only(self.plan, self.standings.plainest)
        freed_memory.trim()
        self.standings.peaks.append(self._agreed(memory.peak()))
        if any(plan.jit_compile for plan in self.standings.trials):
            self.standings.peak_with_xla = self.standings.peak_with_xla or self.standings.peaks[-1]
        self._remember(math.inf)

    def _remember(self, stopped_after: float) -> None:
        standings = self.standings
        if self.session.devices.is_chief and not self._config.deterministic:
            # An earlier run's leader stays that until it has lost.
            is_untried = standings.favourite and standings.favourite not in standings.beaten
            leader = standings.favourite if standings.favourite and is_untried else self.plan
            beaten = [plan.measured() for plan in standings.beaten if plan != leader]
            found = cache.Remembered(leader.measured(), standings.pays_after, beaten, stopped_after)
            cache.write(self._config, cache.key(self._config, self._ready), self._ready, found)

    def _extend_leader(self, program: Program, plainest: Program, feed: Feed, reader: Reader) -> bool:
        """Compiles the leader for a short last batch or for validation, once that has cost as much as it would."""
        standings, training = self.standings, program.step.training
        is_opening = standings.how != "measured" and not plainest.is_warm(reader) and program.shapes_seen < 2
        if training and is_opening and not program.shapes_seen:
            return True
        if not is_opening:
            cost = (standings.leader.compile_seconds or 0.0) * (1.0 if training else EVALUATION_COST)
            is_due = (training and not feed.next_is_short) or standings.waited[training] * LIKELY_GAIN >= cost
            if standings.closed or not is_due or not self._can_afford(cost):
                return False
        if (self.plan, training) in standings.refused or standings.model_changed:
            return False
        standings.waited[training], trial = 0, Trial(self.plan)
        with self._spending(on_opening=is_opening), trial.out_on_error([]):
            if not self._traces_as_before() or not (training or self._can_rehearse_evaluation(feed)):
                trial.judge(Verdict.RULED_OUT)
            else:
                self._checker.rehearse(program, reader if isinstance(feed, ArrayFeed) else feed.rehearsal(1)[0])
        standings.refused |= set() if trial.is_running else {(self.plan, training)}
        return trial.is_running

    def _can_rehearse_evaluation(self, feed: Feed) -> bool:
        hazards = probe.trace(self.session.model, probe.spec_of(feed.sample), training=False).hazards
        return not (hazards.side_effect or (self.plan.model_meets_xla and hazards.lost_in_model))
