"""What tracing, Grappler and XLA do to a model's step under a plan, from the real graphs."""

from dataclasses import asdict, replace

import keras
import tensorflow as tf

from trainer.aliases import Record
from trainer.compilation import blockers, control_flow, legality, rewrites
from trainer.compilation.compiler import Compiler, Entry
from trainer.compilation.plan import Plan
from trainer.diagnostics import graphs, hlo
from trainer.engine import flops
from trainer.engine.prepared import Prepared
from trainer.errors import first_line
from trainer.internals import keras_private
from trainer.tuning.budget import Budget

TENSOR_CORE_MULTIPLE = 8
SIZES = ("units", "filters", "key_dim", "output_dim")


def explain(ready: Prepared, plan: Plan) -> tuple[Record, dict[str, str]]:
    """The report, and XLA's texts by file name. It is of one replica's step on a whole batch."""
    model, devices = ready.session.model, ready.session.devices
    names = blockers.layer_names(model)
    budget = Budget(ready, None)
    in_graph, in_xla = _step(ready, plan.as_graph()), _step(ready, plan.per_step())
    graph = in_graph.trace(ready.feed.sample).graph
    definition = graph.as_graph_def()
    xla, texts = _under_xla(ready, in_xla)
    report = {
        "plan": str(plan),
        "parts": graphs.parts(definition),
        "top_level_nodes": len(definition.node),
        "grappler": [asdict(one) for one in graphs.grappler(graph, devices.kind, dict(plan.grappler), names)],
        "control_flow": graphs.control_flow(definition, names),
        "autograph": _converted(model) if in_graph.compiler.autograph else [],
        "xla": xla | {"in_plan": plan.model_in_xla},
        "rewrites": _rewrites(compiler := (in_xla if plan.model_in_xla else in_graph).compiler),
        "flops_reached": _flops_reached(ready, compiler),
        "memory_mb": {str(one): budget.in_megabytes(one) for one in _to_compare(ready, plan)},
        "kernels": sorted(in_graph.compiler.kernels),
        "tensor_cores": _off_tensor_cores(model, ready.feed.batch_rows // devices.replicas),
    }
    return report, texts


def _step(ready: Prepared, plan: Plan) -> Entry:
    return ready.session.lone_step(plan, ready.feed, ready.situation.steady_shapes)


def _under_xla(ready: Prepared, entry: Entry) -> tuple[Record, dict[str, str]]:
    if obstacle := legality.obstacle(entry.compiler.plan, ready.situation):
        return {"blockers": [obstacle]}, {}
    entry.trace(ready.feed.sample)
    compiler_ir = entry.function.experimental_get_compiler_ir(ready.feed.sample)
    try:
        stages = {"step.hlo": "hlo", "step.optimized.hlo": "optimized_hlo", "step.stablehlo.mlir": "stablehlo"}
        texts = {name: compiler_ir(stage=stage) for name, stage in stages.items()}
    except (ValueError, tf.errors.OpError) as error:
        found = list(map(str, blockers.parse(str(error), ready.session.model))) or [first_line(error)]
        return {"blockers": [f"{one}. {blockers.WAY_ROUND}." for one in found]}, {}
    return {"blockers": [], **hlo.analyse(compiler_ir)}, texts


def _converted(model: keras.Model) -> list[str]:
    functions = [getattr(owner, hook) for owner, hook in control_flow.user_code(model)]
    return list(dict.fromkeys(function.__qualname__ for function in functions))


def _rewrites(compiler: Compiler) -> list[Record]:
    """As they turned out in the compiler's trace."""

    def verdict(match: rewrites.Match) -> str:
        if match.declined:
            return f"declined: {match.declined}"
        if match.rewrite.name not in compiler.plan.rewrites:
            return "fits, but is not in this plan; compile.rewrites=true applies it"
        replaced = match.layer.name in compiler.rewritten[match.rewrite.name]
        return "applied" if replaced else "not applied: the step does not call the layer in a way that it covers"

    grouped: dict[tuple[str, str], list[str]] = {}
    for match in rewrites.survey(compiler.model, compiler.target):
        grouped.setdefault((match.rewrite.name, verdict(match)), []).append(match.layer.name)
    return [{"rewrite": name, "verdict": verdict, "layers": layers} for (name, verdict), layers in grouped.items()]


def _flops_reached(ready: Prepared, compiler: Compiler) -> float | None:
    """The share that lies in layers which were rewritten, or in the head of a chunked loss."""
    names, graph = blockers.layer_names(compiler.model), ready.session.probe.graph
    reached = {name for layers in compiler.rewritten.values() for name in layers}
    reached |= set(filter(None, (blockers.layer_of(logits.op.name, names) for logits in compiler.chunked_logits)))
    counts = [(blockers.layer_of(found.name, names), count) for found, count in flops.by_op(graph)] if graph else []
    total = sum(count for _, count in counts)
    return sum(count for layer, count in counts if layer in reached) / total if total else None


def _to_compare(ready: Prepared, plan: Plan) -> list[Plan]:
    """The model as it is written, the plan, and the plan with its blocks recomputed."""
    recomputing = replace(plan, savings=replace(plan.savings, recompute=plan.savings.recompute or True))
    return [Plan(), plan, *[recomputing] * (not legality.obstacle(recomputing, ready.situation))]


def _off_tensor_cores(model: keras.Model, rows: int) -> list[str]:
    sizes = [("the batch of each replica", "size", rows)] + [
        (layer.name, name, getattr(layer, name))
        for layer in keras_private.layers_of(model)
        for name in SIZES
        if isinstance(getattr(layer, name, None), int) and not type(layer).__name__.endswith("Cell")
    ]
    return [
        f"{owner}: {name} {size}; the next multiple of {TENSOR_CORE_MULTIPLE} is {size + -size % TENSOR_CORE_MULTIPLE}"
        for owner, name, size in sizes
        if size % TENSOR_CORE_MULTIPLE
    ]
