"""`trainer explain`'s report, in words."""

from collections.abc import Iterator
from typing import Any

from trainer.aliases import Record
from trainer.diagnostics.graphs import BOOKKEEPING
from trainer.reports import announcements, text

MAX_NAMED = 12
Section = tuple[str, list[str], list[str], list[list[Any]]]  # title, lines, and a table's columns and rows


def _some(names: list[str], most: int = MAX_NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _ops(counts: dict[str, int]) -> str:
    return _some([f"{count} {op}" for op, count in counts.items() if op not in BOOKKEEPING])


def _xla(xla: Record) -> list[str]:
    if xla["blockers"]:
        return xla["blockers"]
    largest = ", ".join(f"{name} ({size})" for name, size in xla["largest_fusions"].items())
    return [
        "Nothing blocks XLA." + ("" if xla["in_plan"] else " This is what compile=xla would make of the step."),
        f"{xla['fusions']:,} fusions hold {xla['fused_instructions']:,} instructions. The largest: {largest}.",
        f"{text.number(xla['flops'] / 1e6)} MFLOP a step, in matrix products and convolutions.",
        f"Memory: {xla['argument_bytes'] / 2**20:.1f} MB of state and input, "
        f"{xla['working_bytes'] / 2**20:.1f} MB of working space.",
    ]


def sections(report: Record) -> Iterator[Section]:
    parts = ", ".join(f"{count:,} {name}" for name, count in report["parts"].items())
    flow = (
        [f"AutoGraph converted {_some(report['autograph'])}."] if report["autograph"] else ["AutoGraph is not needed."]
    )
    flow += [f"Control flow in the graph: {_some(report['control_flow'])}."] if report["control_flow"] else []
    yield "Traced graph", [f"{sum(report['parts'].values()):,} nodes: {parts}.", *flow], [], []
    rows = [
        [one["name"], one["nodes"] or "off", _ops(one["removed"]), _ops(one["added"]), _some(one["layers"], 6)]
        for one in report["grappler"]
    ]
    start = f"Pass by pass, from the {report['top_level_nodes']:,} nodes outside branches, loops and XLA regions."
    yield "Grappler", [start], ["pass", "nodes left", "removed", "added", "in layers"], rows
    yield "XLA", _xla(report["xla"]), [], []
    rows = [[one["rewrite"], one["verdict"], _some(one["layers"], 6)] for one in report["rewrites"]]
    kernels = [f"They run on our CPU kernels for {', '.join(report['kernels'])}."] if report["kernels"] else []
    share = report["flops_reached"]
    reached = [] if share is None else [f"They reach {share:.0%} of the step's FLOPs."]
    yield "Rewrites", reached + kernels if rows else ["No layer has one."], ["rewrite", "verdict", "layers"], rows

    yield "Memory", ["As estimated from each plan's trace."], *announcements.memory_table(report["memory_mb"])
    yield "Sizes that miss tensor cores", report["tensor_cores"][:MAX_NAMED] or ["None."], [], []


def show(report: Record) -> None:
    console = text.console()
    for title, lines, columns, rows in sections(report):
        console.print(f"\n{title}", style="bold")
        for line in lines:
            console.print(line, soft_wrap=True)
        if rows:
            console.print(text.table(None, columns, rows))


def markdown(report: Record) -> str:
    blocks = []
    for title, lines, columns, rows in sections(report):
        blocks += [f"### {title}", *map(text.escaped, lines), text.markdown(columns, rows) if rows else ""]
    return "\n\n".join(blocks)
