"""`trainer doctor`: checks the installation and the devices, with a remedy for each failure."""

import argparse

from trainer.cli import quiet
from trainer.reports import text


def doctor(arguments: list[str]) -> int:
    argparse.ArgumentParser("trainer doctor", description=__doc__).parse_args(arguments)
    quiet.load_tensorflow()
    import tensorflow as tf

    from trainer.reports import diagnosis

    # With the CPU split in two, there is an all-reduce to try on any machine.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    rows, failed = [], False
    for name, check, remedy in diagnosis.checks():
        try:
            rows.append([name, "ok", check()])
        # A broken installation can raise anything, and the other checks must still run.
        except Exception as error:
            failed = True
            rows.append([name, "FAILED", f"{(str(error).strip().splitlines() or [repr(error)])[0][:200]} {remedy}"])
    text.console().print(text.table(None, ["check", "result", "detail"], rows))
    return int(failed)
