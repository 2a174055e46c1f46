"""Where the two doors meet: check the config, claim the folder, start TensorFlow, train."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from trainer.aliases import UserData
from trainer.compilation import legality
from trainer.config.schema import Config
from trainer.errors import BadInput
from trainer.run import folders
from trainer.run.startup import start_tensorflow

if TYPE_CHECKING:
    import keras

    from trainer.devices import Devices


def train_configured(config: Config, resuming: bool, start: Callable[[Config], Devices]) -> None:
    """The model and data that the config names. `start` loads TensorFlow and picks the devices."""
    legality.check_config(config)
    path = config.run_dir or str(folders.new_path(config))
    with ExitStack() as stack:
        if config.distribute.strategy == "multi_worker":
            devices = start(config)
            folder = stack.enter_context(folders.claimed(devices.from_chief(path), config, resuming, devices.is_chief))
        else:
            # Before TensorFlow loads, so that a refusal comes at once.
            folder = stack.enter_context(folders.claimed(path, config, resuming))
            devices = start(config)
        from trainer.run.configured import job_of
        from trainer.run.run import Run

        run = Run(config, devices, folder, verbose=1, second_interrupt=signal.SIG_DFL)
        run.train(lambda: job_of(config, devices))


def train_called(config: Config, model: keras.Model, call: dict[str, UserData]) -> keras.callbacks.History:
    """The user's model, with the arguments of `Model.fit` in `call`."""
    from trainer.run import arguments
    from trainer.run.called import job_of, pin_as_compiled
    from trainer.run.run import Run

    if not getattr(model, "compiled", False):
        raise BadInput("The model is not compiled. Call model.compile(optimizer, loss) first.")
    call = arguments.settled(call)
    pin_as_compiled(config.compile, model)
    devices = start_tensorflow(config, model)
    # A script has no `resume` command, so it may change what that command may.
    with folders.claimed(config.run_dir, config, resuming=True, is_chief=devices.is_chief) as folder:
        return Run(config, devices, folder, call["verbose"]).train(lambda: job_of(config, model, call))
