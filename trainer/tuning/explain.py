"""What tracing, Grappler and XLA do to a model's step under a plan, from the real graphs."""

from dataclasses import asdict, replace
from typing import Any

import keras
import tensorflow as tf

from trainer import private
from trainer.compilation import blockers, control_flow, rewrites
from trainer.compilation.compiler import Compiler
from trainer.compilation.plan import Plan
from trainer.devices import Devices
from trainer.engine.program import make_step
from trainer.engine.replicas import OneReplica
from trainer.tuning import graphs, hlo
from trainer.tuning.candidates import Space

TENSOR_CORE_MULTIPLE = 8
SIZES = ("units", "filters", "key_dim", "output_dim")


def explain(space: Space, plan: Plan) -> tuple[dict[str, Any], dict[str, str]]:
    """The report, and XLA's texts by file name. It is of one replica's step on a whole batch."""
    model, names = space.session.model, blockers.layer_names(space.session.model)
    # XLA would hide the model from Grappler, so the graph is traced without it.
    graph_plan = replace(plan, run_eagerly=False, xla_reach=None if plan.xla_reach != "update" else "update")
    if graph_plan.precision == "bfloat16_products":
        graph_plan = replace(graph_plan, precision=None)
    entry = _step(space, graph_plan)
    graph = entry.trace(space.ready.feed.sample).graph
    definition = graph.as_graph_def()
    xla, texts = _under_xla(space, replace(plan, run_eagerly=False, xla_reach="step"))
    report = {
        "plan": str(plan),
        "parts": graphs.parts(definition),
        "top_level_nodes": len(definition.node),
        "grappler": [asdict(one) for one in graphs.grappler(graph, space.device, dict(plan.grappler), names)],
        "control_flow": graphs.control_flow(definition, names),
        "autograph": _converted(model) if entry.compiler.autograph else [],
        "xla": xla | {"in_plan": plan.model_in_xla},
        "rewrites": _rewrites(space, plan),
        "tensor_cores": _off_tensor_cores(model, space.ready.feed.batch_rows // space.session.devices.replicas),
    }
    return report, texts


def _step(space: Space, plan: Plan) -> Any:
    session = space.session
    first = Devices(session.devices.names[:1])
    compiler = Compiler(session.model, plan, space.setting(plan), first)
    step = make_step(compiler, OneReplica(first, session.state), True, 1, space.ready.feed)
    return compiler.entry(step.whole, "step")


def _under_xla(space: Space, plan: Plan) -> tuple[dict[str, Any], dict[str, str]]:
    if obstacle := space.session.obstacle(plan, space.ready.feed):
        return {"blockers": [obstacle]}, {}
    entry, sample = _step(space, plan), space.ready.feed.sample
    entry.trace(sample)
    compiler_ir = entry.function.experimental_get_compiler_ir(sample)
    try:
        stages = {"step.hlo": "hlo", "step.optimized.hlo": "optimized_hlo", "step.stablehlo.mlir": "stablehlo"}
        texts = {name: compiler_ir(stage=stage) for name, stage in stages.items()}
    except (ValueError, tf.errors.OpError) as error:
        found: list[Any] = blockers.parse(str(error), space.session.model) or [str(error).splitlines()[0][:200]]
        return {"blockers": [f"{one}. {blockers.WAY_ROUND}." for one in found]}, {}
    return {"blockers": [], **hlo.analyse(compiler_ir)}, texts


def _converted(model: keras.Model) -> list[str]:
    functions = [getattr(owner, hook) for owner, hook in control_flow.user_code(model)]
    return list(dict.fromkeys(function.__qualname__ for function in functions))


def _rewrites(space: Space, plan: Plan) -> list[dict[str, Any]]:
    grouped: dict[tuple[str, str], list[str]] = {}
    for match in rewrites.survey(space.session.model, space.setting(plan)):
        unused = "fits, but is not in this plan; compile.rewrites=true applies it"
        verdict = "applied" if match.rewrite.name in plan.rewrites else unused
        key = (match.rewrite.name, f"declined: {match.declined}" if match.declined else verdict)
        grouped.setdefault(key, []).append(match.layer.name)
    return [{"rewrite": name, "verdict": verdict, "layers": layers} for (name, verdict), layers in grouped.items()]


def _off_tensor_cores(model: keras.Model, rows: int) -> list[str]:
    sizes = [("the batch of each replica", "size", rows)] + [
        (layer.name, name, getattr(layer, name))
        for layer in private.layers_of(model)
        for name in SIZES
        if isinstance(getattr(layer, name, None), int) and not type(layer).__name__.endswith("Cell")
    ]
    return [
        f"{owner}: {name} {size}; the next multiple of {TENSOR_CORE_MULTIPLE} is {size + -size % TENSOR_CORE_MULTIPLE}"
        for owner, name, size in sizes
        if size % TENSOR_CORE_MULTIPLE
    ]
