"""Whether a plan's whole step gives another's loss and gradients, on the first batch and with the update switched off.

The very program that would train is run, so the check also compiles it. Random draws are the same under every plan.
"""

import numpy as np
import tensorflow as tf

from trainer.aliases import Batch
from trainer.compilation import precision
from trainer.compilation.plan import Plan
from trainer.devices import freed_memory
from trainer.engine.prepared import Prepared
from trainer.engine.program import Program, Reader
from trainer.engine.update import MAX_SKIPS_IN_A_ROW
from trainer.engine.variables import preserved
from trainer.tuning.trials import Trial, Verdict

# Of the relative error. Rounding flips some ReLUs and maxima, so gradients differ by far more than one rounding does.
TOLERANCES = {"float32": 0.02, "tf32": 0.1, "16 bits": 0.5}
# A gradient this much smaller than all of them together may be nothing but rounding.
NEGLIGIBLE = 0.02
ROUNDING = 4 * float(np.finfo(np.float32).eps)
LOSS_SCALE = 256.0  # low enough not to overflow


def arithmetic(policy: str, device: str) -> str:
    if policy not in ("float32", "float64"):
        return "16 bits"
    return "tf32" if device == "GPU" and tf.config.experimental.tensor_float_32_execution_enabled() else "float32"


def tolerance(policy: str, device: str) -> float:
    return TOLERANCES[arithmetic(policy, device)]


class Checker:
    """Rehearses programs. A rehearsal leaves every variable as it was, and reads no batch but the first."""

    def __init__(self, ready: Prepared) -> None:
        self._session, self._feed = ready.session, ready.feed

    def rehearse(self, program: Program, reader: Reader) -> np.ndarray:
        """The loss and a sample of each gradient, a row each."""
        state, replicas = self._session.state, self._session.replicas
        freed_memory.release_tensors()
        with self._session.aside(), freed_memory.trimming():
            for copy in replicas.copies(state.loss_scale):
                copy.assign(LOSS_SCALE)
            program.rehearse(reader)
            return replicas.read(state.gradient_sample).numpy()

    def results(self, plan: Plan) -> np.ndarray:
        return self.rehearse(self._session.program(plan, self._feed), self._feed.rehearsal(1)[0])

    def check(self, trial: Trial, reference: Plan) -> None:
        trial.deviation = self._difference(self.results(reference), self.results(trial.plan))
        if not self.allows(trial.plan, reference, trial.deviation):
            trial.judge(Verdict.WRONG, "its gradients differ from the reference")

    def agree_on(self, batch: Batch, reference: Plan, other: Plan) -> bool:
        """Whether two plans' steps do so closely, on one replica and any batch."""
        session = self._session

        def results(plan: Plan) -> np.ndarray:
            state = session.state
            with session.aside(), session.replicas.on(0):
                state.skipped_in_a_row.assign(MAX_SKIPS_IN_A_ROW)
                state.loss_scale.assign(LOSS_SCALE)
                session.lone_step(plan, self._feed, steady_shapes=False)(batch)
                return state.gradient_sample.numpy()

        return self._difference(results(reference), results(other)) <= self._tolerance(reference) / 10

    def _tolerance(self, plan: Plan) -> float:
        return tolerance(plan.precision or precision.own_precision(self._session.model), self._session.devices.kind)

    def allows(self, plan: Plan, reference: Plan, deviation: float) -> bool:
        if deviation <= max(map(self._tolerance, (plan, reference))):
            return True
        return deviation <= TOLERANCES["16 bits"] and deviation <= 3 * self._sensitivity(reference)

    def _sensitivity(self, reference: Plan) -> float:
        """How far the reference itself moves when each weight is off by a rounding. In a very deep net that is far."""
        exact, random = self.results(reference), np.random.default_rng(0)
        weights = [self._session.replicas.copies(weight) for weight in self._session.model.trainable_weights]
        with preserved([copy for copies in weights for copy in copies]):
            for copies in weights:
                nudged = copies[0].numpy() * (1 + ROUNDING * random.standard_normal(copies[0].shape, "float32"))
                for copy in copies:
                    copy.assign(tf.cast(nudged, copy.dtype))
            return self._difference(exact, self.results(reference))

    def _difference(self, reference: np.ndarray, other: np.ndarray) -> float:
        """The largest relative error, among the loss and each weight's gradient."""
        sizes = np.linalg.norm(reference.astype("float64"), axis=1)
        floors = np.r_[1e-5, np.full(len(sizes) - 1, NEGLIGIBLE * np.linalg.norm(sizes[1:]) + 1e-12)]
        errors = np.linalg.norm(other.astype("float64") - reference, axis=1) / (sizes + floors)
        return self._session.devices.all_reduce_max(float(np.nan_to_num(np.max(errors), nan=1e9, posinf=1e9)))
