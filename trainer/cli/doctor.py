"""`trainer doctor`: checks the installation and the devices, with a remedy for each failure."""

import argparse
import sys
from typing import TYPE_CHECKING

from trainer.api import fit
from trainer.cli import quiet
from trainer.config.loading import compose
from trainer.errors import BadInput, first_line
from trainer.reports import text

if TYPE_CHECKING:
    from trainer.diagnostics.plan_matrix import Result

LEGEND = (
    "Each cell has the milliseconds a step, the speed-up over Model.fit on the same devices, and how far the weights' "
    "change is from that of the CPU run eagerly in float32."
)


def doctor(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("trainer doctor", description=__doc__)
    parser.add_argument("--full", action="store_true", help="also train every built-in model under every plan")
    parser.add_argument("overrides", nargs="*", metavar="distribute.all_reduce=NAME", help="the all-reduce to try")
    options = parser.parse_intermixed_args(arguments)
    if others := [word for word in options.overrides if not word.startswith("distribute.all_reduce=")]:
        raise BadInput(f"doctor picks its own models, plans and devices. Drop {others[0]}.")
    all_reduce = compose(options.overrides, "fit").distribute.all_reduce
    quiet.load_tensorflow(warnings=True)
    _split_the_cpu()
    from trainer.diagnostics.doctor import checks

    rows, failed = [], set()
    for name, check, remedy in checks(all_reduce):
        try:
            rows.append([name, "ok", check()])
        # A broken installation can raise anything, and the other checks must still run.
        except Exception as error:
            failed.add(name)
            rows.append([name, "FAILED", f"{first_line(error)} {remedy}"])
    text.console().print(text.table(None, ["check", "result", "detail"], rows))
    # With the all-reduce that needs no library, the plans can still be tried on all devices.
    overrides = ["distribute.all_reduce=one_device"] if "all-reduce" in failed else options.overrides
    return int((options.full and not _every_plan_agrees(overrides)) or bool(failed))


def _split_the_cpu() -> None:
    """So that any machine has an all-reduce to try, and a replica on the CPU to compare each GPU's with."""
    import tensorflow as tf

    from trainer.internals import tf_private

    if not tf_private.tensorflow_started():
        gpus = tf.config.get_visible_devices("GPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * max(len(gpus), 2)
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def _every_plan_agrees(overrides: list[str]) -> bool:
    from trainer.diagnostics.plan_matrix import prove

    rows, faults = [], []
    for row in prove(fit, overrides):
        if row.plan == "Model.fit":
            print(f"training {row.model} on {row.devices}", file=sys.stderr, flush=True)
            under_keras = row.by_precision
        cells = [_cell(result, under_keras[precision]) for precision, result in row.by_precision.items()]
        rows.append([row.model, row.devices, row.plan, *cells])
        faults += [(row, precision, result.fault) for precision, result in row.by_precision.items() if result.fault]
    console = text.console()
    console.print()
    console.print(text.table(None, ["model", "devices", "plan", *under_keras], rows))
    console.print(" ".join([LEGEND, *(f"All devices were joined by {one}." for one in overrides)]), soft_wrap=True)
    for row, precision, fault in faults:
        console.print(f"{row.model}, {row.devices}, {row.plan}, {precision}: {fault}", soft_wrap=True)
    return all(row.plan == "Model.fit" for row, _, _ in faults)


def _cell(result: Result, under_keras: Result) -> str:
    if result.step_ms is None:
        return "FAILED"
    if result.deviation is None:
        return f"{result.step_ms:6.2f} ms"
    speedup = f"{under_keras.step_ms / result.step_ms:5.2f}x" if under_keras.step_ms else " " * 6
    return f"{result.step_ms:6.2f} ms {speedup} {result.deviation:.0e} {'FAILED' if result.fault else 'ok'}"
