"""Each Grappler pass on and off, on a real train step. It takes trainer's overrides, such as model=convnet."""

import sys
from dataclasses import fields

from timing import best_ms, show

from trainer.compilation.plan import Plan
from trainer.config.loading import compose
from trainer.config.schema import Grappler
from trainer.run.startup import start_tensorflow

STEPS = 10


def main() -> None:
    from trainer.run.configured import job_of
    from trainer.run.job import prepare

    config = compose(sys.argv[1:])
    devices = start_tensorflow(config)
    ready = prepare(config, job_of(config, devices), devices)
    reader, steps = ready.feed.rehearsal(STEPS)
    rows = []
    for name in (field.name for field in fields(Grappler)):
        programs = [ready.session.program(Plan(grappler=((name, on),)), ready.feed) for on in (True, False)]
        on, off = best_ms([lambda program=program: program.run(reader, steps) for program in programs], rounds=3)
        rows.append([name, on / steps, off / steps, off / on])
    show("Milliseconds a step", ["pass", "on", "off", "off / on"], rows)


if __name__ == "__main__":
    main()
