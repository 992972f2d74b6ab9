"""The verbs of rollout and reference, which are the same wherever the recipe places those roles."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from treadle.engine import Group
from treadle.errors import RankError, WorkerError
from treadle.model.source import Source
from treadle.model.weights import Weights
from treadle.parallel.models import Model
from treadle.parallel.seat import ORPHANED, is_orphan
from treadle.recipe import Recipe
from treadle.roles import messages
from treadle.roles.actor import Actor
from treadle.roles.errands import Aside, Errands
from treadle.roles.launch import Pools
from treadle.roles.link import Link
from treadle.roles.weight_sync import Outlet, numerics
from treadle.run.timeline import ACTOR, REFERENCE, ROLLOUT

T = TypeVar("T")
LogProbs = list[list[list[float]]]


@dataclass(frozen=True)
class Turn:
    """Which micro-batch a job is for. Evaluation has step 0: it goes first, and is not traced."""

    step: int
    micro_batch: int


class Placement:
    """For the length of a `with` block, in the thread that is to call the reward functions."""

    def __init__(self, recipe: Recipe, source: Source, actor: Actor, pools: Pools) -> None:
        self._recipe, self._source, self._actor = recipe, source, actor
        self._rollout, self._reference = pools.get(ROLLOUT), pools.get(REFERENCE)
        self._timeline, self._step, self.stop = actor.timeline, 0, actor.stop
        self._aside: Aside | None = None
        self.errands, self._restarts = Errands(), list[Link]()
        self._scoring = {
            "temperature": recipe.grpo.temperature,
            "micro_batch_tokens": recipe.train.micro_batch_tokens,
            "with_adapters": False,
        }

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._rollout:
                self._aside, self._outlet = Aside(), Outlet(self._actor.model)
                stack.callback(self._aside.close, self._actor.model.shared.local.cancel)
                stack.enter_context(self._rollout)
                self._rollout.open(self._load_sampler, self._send_weights, self._restarted)
            if self._reference:
                stack.enter_context(self._reference)
                self._reference.open(self._load_reference, len, self._restarted)
            elif self._recipe.grpo.beta > 0:
                model = self._actor.model  # With LoRA, its frozen weights are the reference.
                self._own_reference: Model = (
                    model if model.info.has_adapters else model.team.load(self._reference_weights())
                )
            stack.callback(self.errands.close)
            for pool in filter(None, (self._rollout, self._reference)):
                pool.await_ready()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def beside_rewards(self, step: int, work: Callable[[], T]) -> T:
        """Does the actor's work. While others sample, this thread is left to the rewards."""
        self._step = step
        if self._aside and is_orphan():
            raise RankError(f"{ACTOR} rank 0: {ORPHANED}")
        return self.errands.until(self._aside.submit(work)) if self._aside else work()

    def sample(
        self, prompts: list[list[int]], options: dict[str, Any], turn: Turn
    ) -> Future[list[Group]]:
        def here() -> list[Group]:
            self.stop.give_up_if_requested(turn.step)
            with self._traced("rollout", "sample", ROLLOUT, turn):
                # A GPU's sampler and trainer round differently, and might choose other experts.
                model = self._actor.model
                own = options | {"record_routing": model.device != "cpu"}
                return _in_order(list(model.sample(prompts, **own)))

        def apart(link: Link) -> list[Group]:
            reply = self._ask(link, messages.Sample(prompts, json.dumps(options)), "rollout", turn)
            return _in_order([group.restore() for group in reply.groups])

        if self._rollout:
            return self._rollout.submit((turn.step, turn.micro_batch), apart)
        return self.errands.submit(here)

    def score(self, groups: list[Group], turn: Turn) -> Callable[[], LogProbs]:
        """A call that gives the reference's log-probs. A reference apart begins on them at once."""

        def here() -> LogProbs:
            with self._traced("refer_inference", "score", REFERENCE, turn):
                return self._own_reference.score_completions(groups, **self._scoring)

        def apart(link: Link) -> LogProbs:
            members = [[completion.ids for completion in g.completions] for g in groups]
            order = messages.Score([g.prompt for g in groups], members, json.dumps(self._scoring))
            return self._ask(link, order, "refer_inference", turn).logprobs

        if self._reference:
            return self._reference.submit((turn.step, turn.micro_batch), apart).result
        return here

    def sync(self, step: int) -> None:
        """Gives the samplers the actor's weights, between two of their micro-batches."""
        if not self._rollout:
            return
        # The step is whole by now. The next job meets the same error, when the run can be saved.
        with (
            suppress(WorkerError),
            self._rollout.paused() as links,
            self._timeline.span("weight_sync", step),
        ):
            self._send_weights(links)

    def take_restarts(self) -> int:
        """How many workers have come back since the last call."""
        return len([self._restarts.pop() for _ in range(len(self._restarts))])

    def _traced(self, span: str, lap: str, role: str, turn: Turn) -> ExitStack:
        stack = ExitStack()
        if turn.step:
            details = {"micro_batch": turn.micro_batch}
            stack.enter_context(self._timeline.span(span, turn.step, role, **details))
            stack.enter_context(self._actor.stopwatch.lap(lap, role))
        return stack

    def _ask(self, link: Link, order: messages.Order, span: str, turn: Turn) -> messages.Reply:
        reply = link.ask(order)
        if turn.step:
            where = (turn.step, link.part.name, 0)
            self._timeline.add(span, reply.begin, reply.end, *where, micro_batch=turn.micro_batch)
            self._timeline.add_laps(reply.laps, turn.step)
        return reply

    def _reference_weights(self) -> Weights:
        recipe = self._recipe
        return self._source.reference_weights(dtype=recipe.model.dtype, seed=recipe.train.seed)

    def _load(self, link: Link, weights: Weights) -> None:
        link.ask(messages.Load(json.dumps(vars(weights)), numerics(self._actor.model.team)))

    def _load_reference(self, link: Link) -> None:
        self._load(link, self._reference_weights())

    def _load_sampler(self, link: Link) -> None:
        with self._actor.stored() as weights:
            self._load(link, weights)
        self._outlet.connect(link)

    def _send_weights(self, links: Sequence[Link]) -> None:
        with self._actor.steady:
            self._outlet.send(links)

    def _restarted(self, link: Link, lost_at: float) -> None:
        self._restarts.append(link)
        if self._step:
            self._timeline.add("restart", lost_at, time.monotonic(), self._step, link.part.name, 0)


def _in_order(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.index)
