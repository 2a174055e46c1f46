"""Which savings of memory a run makes: those that are pinned or cost no time, and then as many more as it needs."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace

from trainer.aliases import Record
from trainer.compilation import legality, space
from trainer.compilation.plan import Plan, Savings
from trainer.config.schema import Compile
from trainer.data.batches import first_rows, rows_of
from trainer.engine.prepared import Prepared
from trainer.errors import BadInput
from trainer.tuning.budget import MB, Budget
from trainer.tuning.checking import Checker

LARGE_LOGITS_BYTES = 128 * MB
CHEAP_SPLITS = (2, 4)  # into so few micro-batches, a step loses less time than by recomputing
NOT_CHUNKED = "The loss is not chunked, since the logits are needed whole or do not come straight from a projection."
NOT_BLOCKWISE = "No attention goes block by block, since none that a rewrite takes has more queries than one block."
NOT_RECOMPUTED = "No block is recomputed, since each reads a weight or tensor from outside, or gets no gradient."
UNUSED = {"chunked_loss": NOT_CHUNKED, "blockwise_attention": NOT_BLOCKWISE, "recompute": NOT_RECOMPUTED}
MIXES_ROWS = "the model or its loss mixes the rows of a batch"


class Fitting:
    """`opening` gives the plan that a run with some savings would start on."""

    def __init__(self, config: Compile, ready: Prepared, opening: Callable[[Savings], Plan]) -> None:
        self._ready, self._opening = ready, opening
        self.is_large = space.is_large(config, ready.situation)
        self.budget = Budget(ready, config.memory_limit_mb)
        self.notes: list[str] = []
        self._pinned = Savings.of(vars(config))
        is_free = (config.measure or self.budget.is_asked_for) and not config.run_eagerly
        self._open = {name for name in vars(self._pinned) if is_free and getattr(config, name) is None}
        self.is_tight = bool((is_free or self.budget.is_asked_for) and self.budget.is_tight)
        self.tried: list[Savings] = []
        self._splits_alike: bool | None = None

    def choices(self, resumed: Savings | None = None) -> Iterator[Savings]:
        """From the fastest that fits to the leanest. The next is for a GPU that runs out of memory after all."""
        if self._pinned.micro_batches > 1 and not self._can_split(self._pinned):
            raise BadInput(f"compile.micro_batches would change the result, since {MIXES_ROWS}. Leave it out.")
        tried = self.tried
        for wanted in self._ladder(resumed):
            if (savings := self._possible(wanted)) not in tried:
                tried.append(savings)
                if not self.is_tight or self.budget.fits(self._opening(savings)):
                    yield savings
        plan = min(map(self._opening, tried), key=self.budget.needed)
        if self.budget.fits(plan):
            return
        if not self.budget.is_asked_for and self.budget.may_just_fit(plan):
            yield plan.savings
        raise BadInput(self._refusal(plan))

    def _ladder(self, resumed: Savings | None) -> Iterator[Savings]:
        here = self._ready.situation
        if resumed:
            yield resumed
        has_large_logits = here.logits_bytes >= LARGE_LOGITS_BYTES and here.device == "CPU"
        yield Savings(chunked_loss=has_large_logits, blockwise_attention=self.is_large)
        yield (lean := Savings(chunked_loss=bool(here.logits_bytes), blockwise_attention=True))
        yield from (replace(lean, micro_batches=count) for count in CHEAP_SPLITS)
        # The last has a row in each.
        counts = (2**power for power in range((self.budget.rows - 1).bit_length() + 1))
        yield from (replace(lean, recompute=True, micro_batches=count) for count in counts)

    def _possible(self, wanted: Savings) -> Savings:
        """With what the config pins, and without what would change this model's result or gain it nothing."""
        savings, here = self._pinned, self._ready.situation
        wanted = replace(
            wanted,
            micro_batches=min(wanted.micro_batches, self.budget.rows),
            blockwise_attention=wanted.blockwise_attention and here.attends,
        )
        for name, value in wanted.chosen().items():
            more = replace(savings, **{name: value})
            is_legal = name in self._open and not legality.obstacle(replace(self._opening(savings), savings=more), here)
            savings = more if is_legal and (name != "micro_batches" or self._can_split(more)) else savings
        return self._without_unused(savings)

    def _without_unused(self, savings: Savings) -> Savings:
        """So that the plan names no saving of which its trace makes nothing. Such a one is not tried again."""
        doubtful = [name for name in savings.chosen() if name in UNUSED]
        here = self._ready.situation
        # The trace is of the first batch, and a later one may be longer than a block. Nor is it worth a side effect.
        if not here.steady_shapes or here.hazards.side_effect:
            doubtful = [name for name in doubtful if name != "blockwise_attention"]
        made = self.budget.trace(self._opening(savings)).savings.chosen() if doubtful else {}
        unused: Record = {name: False for name in doubtful if name not in made}
        # Attention is mostly short, which is no news to one who did not ask for blocks.
        self.notes += [UNUSED[name] for name in unused if name != "blockwise_attention" or name not in self._open]
        self._open -= unused.keys()
        self._pinned = replace(self._pinned, **unused)
        return replace(savings, **unused)

    def _can_split(self, savings: Savings) -> bool:
        """Two rows give the same loss and gradients together as apart."""
        self._opening(savings)  # which refuses what the trace alone rules out
        if self._splits_alike is None:
            batch = first_rows(self._ready.feed.sample, 2)
            lean = replace(savings, micro_batches=1)
            plans = Plan(savings=lean), Plan(savings=replace(lean, micro_batches=2))
            self._splits_alike = Checker(self._ready).agree_on(batch, *plans) if rows_of(batch) == 2 else False
        return self._splits_alike

    def _refusal(self, plan: Plan) -> str:
        budget, replicas = self.budget, self._ready.situation.replicas
        cause = (
            f"A step needs about {budget.needed(plan) / MB:,.0f} MB at the least ({budget.trace(plan).footprint}), and "
            + (
                f"compile.memory_limit_mb allows {budget.limit / MB:,.0f}."
                if budget.is_asked_for
                else f"there are {budget.limit / MB:,.0f}."
            )
        )
        whole = replace(plan, savings=replace(plan.savings, micro_batches=1))
        if rows := bisect.bisect(range(1, budget.rows), False, key=lambda rows: not budget.fits(whole, rows)):
            return f"{cause} A batch size of {rows * replicas} would fit; train.accumulation_steps can make up for it."
        return f"{cause} No batch size would fit. Allow more, shorten the examples, or train fewer weights, as by LoRA."
