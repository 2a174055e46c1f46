"""Reading a profile back: each device's time by op and by layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from xprof.profile_data import ProfileData

from trainer.aliases import Record
from trainer.compilation.blockers import layer_of
from trainer.internals import tf_private
from trainer.reports import text

TOP = 8
# Their time is that of the ops inside them.
CONTAINERS = re.compile(r"while|conditional|call|(Stateless)?(While|If)|(Stateful)?PartitionedCall|_?Xla(Launch|Run)")
PARTS = {
    "update": "(update)",
    "all_reduce": "(all-reduce)",
    "input": "(input)",
    "metrics": "(metrics)",
    "compile_loss": "(loss)",
}
COLUMNS = ("op", "ms a step", "layer", "ms a step")

Instructions = dict[tuple[str, str], tuple[str, str]]  # (module, instruction) -> (node name, op)


def mark_steps(path: Path) -> Instructions:
    """Make xprof go by our step markers, and return where each of XLA's instructions came from.

    xprof takes the iterations of any `tf.while_loop` for the steps, and then finds no step time at all.
    """
    space = tf_private.XSpace.FromString(path.read_bytes())
    instructions: Instructions = {}
    for plane in space.planes:
        for stat in plane.stat_metadata.values():
            stat.name = "loop_iteration" if stat.name == "iter_num" else stat.name
        stats = (stat for event in plane.event_metadata.values() for stat in event.stats)
        for stat in (stat for stat in stats if plane.stat_metadata[stat.metadata_id].name == "Hlo Proto"):
            module = tf_private.HloProto.FromString(stat.bytes_value).hlo_module
            for one in (one for computation in module.computations for one in computation.instructions):
                kind = one.opcode if CONTAINERS.fullmatch(one.opcode) else f"{one.metadata.op_type or one.opcode} (XLA)"
                instructions[module.name, one.name] = (one.metadata.op_name, kind)
    path.write_bytes(space.SerializeToString())
    return instructions


def read(path: Path, steps: int, devices: list[str], layers: set[str]) -> Record:
    """`devices` are those of this process's replicas, in order."""
    instructions = mark_steps(path)
    by_op: Record = defaultdict(Counter)
    by_layer: Record = defaultdict(Counter)
    for plane in ProfileData.from_serialized_xspace(path.read_bytes()).planes:
        on_host = plane.name == "/host:CPU"
        if not (on_host or plane.name.startswith("/device:")):
            continue
        for node, op, ms in _ops(plane, instructions, on_host):
            device = _host_device(node, devices) if on_host else plane.name.removeprefix("/device:").split()[0]
            part = next((PARTS[scope] for scope in re.sub(r"_\d+/", "/", node).split("/") if scope in PARTS), None)
            by_op[device][op] += ms / steps
            by_layer[device][part or layer_of(node, layers) or "(other)"] += ms / steps
    return {
        "steps": steps,
        "steps_per_call": 1,
        "devices": {
            device: {
                "op_ms": by_op[device].total(),
                "ops": dict(by_op[device].most_common()),
                "layers": dict(by_layer[device].most_common()),
            }
            for device in sorted(by_op)
        },
        "silent_devices": [device for device in devices if device not in by_op],
    }


def _ops(plane: Any, instructions: Instructions, on_host: bool) -> Iterator[tuple[str, str, float]]:
    for event in (event for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if known := instructions.get((stats.get("hlo_module", ""), stats.get("hlo_op", ""))):
            node, op = known
        elif named := re.fullmatch(r"([\w./>-]*):(\w+)", stats.get("tf_op") or event.name):
            node, op = named.groups()
        elif event.name == "EagerExecute" and stats.get("is_func") == "0":
            node, op = "", stats["eager_op"]
        elif on_host:
            continue
        else:
            node, op = stats.get("name", ""), event.name
        if not CONTAINERS.fullmatch(op):
            yield node, op, event.duration_ns / 1e6


def _host_device(node: str, devices: list[str]) -> str:
    """Virtual CPUs share their threads, so only an op's name says whose it is."""
    if not devices[0].startswith("CPU"):
        return "host"
    replica = re.search(r"(?:^|/)replica(\d+)(?:_\d+)?/", node)
    return devices[int(replica[1])] if replica else devices[0] if len(devices) == 1 else "host"


def _rows(figures: Record) -> list[tuple]:
    ops, layers = ([*figures[key].items(), *[(None, None)] * TOP][:TOP] for key in ("ops", "layers"))
    return [(*op, *layer) for op, layer in zip(ops, layers, strict=True) if op[0] or layer[0]]


def _heading(report: Record) -> str:
    return (
        f"{report['steps']} steps, run one per call, at {text.number(report['step_ms'])} ms a step under the profiler. "
        "Ops that run side by side each count in full."
    )


def describe(report: Record) -> Iterator[RenderableType]:
    yield f"profile  {_heading(report)}"
    for device, figures in report["devices"].items():
        yield text.table(f"{device}: {text.number(figures['op_ms'])} ms of ops a step", COLUMNS, _rows(figures))
    for device in report["silent_devices"]:
        yield f"warning  {device} left no events in the profile. On a GPU that needs CUPTI; run trainer doctor."


def markdown(report: Record) -> str:
    tables = [f"**{name}**\n\n{text.markdown(COLUMNS, _rows(figures))}" for name, figures in report["devices"].items()]
    return "\n\n".join([_heading(report), *tables])
