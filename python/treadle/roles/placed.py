"""Sampling and the reference's scoring, called alike wherever the recipe places those roles."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from treadle.base.errors import RankError, WorkerError
from treadle.base.stopping import StepGivenUpError
from treadle.distributed.launcher import ORPHANED, is_orphan
from treadle.engine import Group, deserialize, serialize
from treadle.model.distributed import Advance, DistributedModel, Draw
from treadle.model.source import Source
from treadle.model.teacher import teacher_weights
from treadle.model.weights import Weights
from treadle.recipe.roles import ACTOR, REFERENCE, ROLLOUT
from treadle.recipe.schema import Recipe
from treadle.roles import messages
from treadle.roles.actor import Actor
from treadle.roles.connection import WorkerConnection
from treadle.roles.executors import EngineThread, MainThreadExecutor
from treadle.roles.launch import Pools
from treadle.roles.weight_sync import WeightSender, numerics

T = TypeVar("T")


@dataclass(frozen=True)
class JobId:
    """Which micro-batch a job is for. Evaluation has step 0: it goes first, and is not traced."""

    step: int
    micro_batch: int


class PlacedRoles:
    """For the length of a `with` block, in the thread that is to call the reward functions."""

    def __init__(
        self, recipe: Recipe, source: Source, teacher: Source | None, actor: Actor, pools: Pools
    ) -> None:
        self._recipe, self._source, self._actor = recipe, source, actor
        self._rollout, self._reference = pools.get(ROLLOUT), pools.get(REFERENCE)
        self._timeline, self._step = actor.timeline, 0
        self._engine_thread: EngineThread | None = None
        self.main_thread, self._restarts = MainThreadExecutor(), list[WorkerConnection]()
        self._teacher = teacher
        self._method = "with_teacher_states" if teacher else "with_ref_logprobs"
        self._scoring: dict[str, Any] = {"micro_batch_tokens": recipe.train.micro_batch_tokens}
        if not teacher:
            self._scoring |= {"temperature": recipe.sampling.temperature, "with_adapters": False}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._rollout:
                self._engine_thread, self._sender = EngineThread(), WeightSender(self._actor.model)
                stack.callback(self._engine_thread.close, self._actor.model.shared.local.cancel)
                stack.enter_context(self._rollout)
                self._rollout.open(self._load_sampler, self._send_weights, self._restarted)
            if self._reference:
                stack.enter_context(self._reference)
                self._reference.open(self._load_reference, len, self._restarted)
            elif self._recipe.needs.reference:
                self._own_reference = model = self._actor.model
                # With LoRA and no teacher, its frozen weights are the reference.
                if self._teacher or not model.info.has_adapters:
                    weights = self._reference_weights()
                    self._own_reference = DistributedModel(model.rank_group, weights)
            stack.callback(self.main_thread.close)
            for pool in filter(None, (self._rollout, self._reference)):
                pool.await_ready()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def beside_rewards(self, step: int, work: Callable[[], T]) -> T:
        """Does the actor's work. While others sample, this thread is left to the rewards."""
        self._step = step
        if not self._engine_thread:
            return work()
        if is_orphan():
            raise RankError(f"{ACTOR} rank 0: {ORPHANED}")
        return self.main_thread.until(self._engine_thread.submit(work))

    def sample(
        self, prompts: list[list[int]], options: dict[str, Any], job: JobId
    ) -> Future[list[Group]]:
        def here() -> list[Group]:
            self._actor.stop.give_up_if_requested(job.step)
            with self._traced("rollout", "sample", ROLLOUT, job):
                # A GPU's sampler and trainer round differently, and might choose other experts.
                model = self._actor.model
                own = options | {"record_routing": model.device != "cpu"}
                return _in_order(list(model.sample(prompts, **own)))

        def apart(worker: WorkerConnection) -> list[Group]:
            reply = self._ask(worker, messages.Sample(prompts, json.dumps(options)), "rollout", job)
            return _in_order(deserialize(reply.groups))

        if self._rollout:
            return self._rollout.submit((job.step, job.micro_batch), apart)
        return self.main_thread.submit(here)

    def with_sampler(
        self, work: Callable[[Advance, int], T], options: dict[str, Any], job: JobId
    ) -> Future[T]:
        """`work` gets a sampler, and the version of its weights, which stay until it returns."""
        result: Future[T] = Future()

        def here() -> T:
            with self._traced("rollout", "sample", ROLLOUT, job):
                model = self._actor.model
                return work(
                    model.sampler(**options, record_routing=model.device != "cpu"), model.version
                )

        def apart(worker: WorkerConnection) -> None:
            def advance(submitted: list[Any], aborted: list[int]) -> list[Draw]:
                reply = worker.ask(messages.Advance(json.dumps(submitted), aborted))
                return list(json.loads(reply.draws))

            begin = time.monotonic()
            try:
                done = work(advance, worker.ask(messages.OpenSampler(json.dumps(options))).version)
            except StepGivenUpError as error:  # The pool goes on, for a step that may be ending.
                return result.set_exception(error)
            if job.step:
                where = (job.step, worker.spec.name, 0)
                self._timeline.add(
                    "rollout", begin, time.monotonic(), *where, micro_batch=job.micro_batch
                )
            result.set_result(done)

        if not self._rollout:
            return self.main_thread.submit(here)
        ran = self._rollout.submit((job.step, job.micro_batch), apart)
        ran.add_done_callback(
            lambda _: None if result.done() else result.set_exception(ran.exception())
        )
        return result

    def score(self, groups: list[Group], job: JobId) -> Callable[[], list[Group]]:
        """A call that gives copies with the reference's scores. One apart begins at once."""

        def here() -> list[Group]:
            with self._traced("refer_inference", "score", REFERENCE, job):
                scored: list[Group] = self._own_reference.shared.call(
                    self._method, groups, **self._scoring
                )
                return scored

        def apart(worker: WorkerConnection) -> list[Group]:
            request = messages.Score(serialize(groups), self._method, json.dumps(self._scoring))
            return _in_order(deserialize(self._ask(worker, request, "refer_inference", job).groups))

        if self._reference:
            return self._reference.submit((job.step, job.micro_batch), apart).result
        return here

    def sync(self, step: int) -> None:
        """Gives the samplers the actor's weights, between two of their micro-batches."""
        if not self._rollout:
            return
        # The step is whole by now. The next job meets the same error, when the run can be saved.
        with (
            suppress(WorkerError),
            self._rollout.paused() as workers,
            self._timeline.span("weight_sync", step),
        ):
            self._send_weights(workers)

    def take_restarts(self) -> int:
        """How many workers have come back since the last call."""
        return len([self._restarts.pop() for _ in range(len(self._restarts))])

    def _traced(self, span: str, rank_span: str, role: str, job: JobId) -> ExitStack:
        stack = ExitStack()
        if job.step:
            details = {"micro_batch": job.micro_batch}
            stack.enter_context(self._timeline.span(span, job.step, role, **details))
            stack.enter_context(self._actor.timer.span(rank_span, role))
        return stack

    def _ask(
        self, worker: WorkerConnection, request: messages.Request, span: str, job: JobId
    ) -> messages.Reply:
        reply = worker.ask(request)
        if job.step:
            where = (job.step, worker.spec.name, 0)
            self._timeline.add(span, reply.begin, reply.end, *where, micro_batch=job.micro_batch)
            self._timeline.add_rank_spans(reply.rank_spans, job.step)
        return reply

    def _reference_weights(self) -> Weights:
        recipe = self._recipe
        if self._teacher:
            return teacher_weights(recipe, self._teacher)
        return self._source.reference_weights(dtype=recipe.model.dtype, seed=recipe.train.seed)

    def _load(self, worker: WorkerConnection, weights: Weights) -> messages.Reply:
        own = numerics(self._actor.model.rank_group, weights.dtype)
        return worker.ask(messages.Load(json.dumps(vars(weights)), own))

    def _load_reference(self, worker: WorkerConnection) -> None:
        self._load(worker, self._reference_weights())

    def _load_sampler(self, worker: WorkerConnection) -> None:
        with self._actor.stored() as weights:
            loaded = self._load(worker, weights)
        self._sender.connect(worker, loaded.devices)

    def _send_weights(self, workers: Sequence[WorkerConnection]) -> None:
        with self._actor.steady:
            self._sender.send(workers)

    def _restarted(self, worker: WorkerConnection, lost_at: float) -> None:
        self._restarts.append(worker)
        if self._step:
            role = worker.spec.name
            self._timeline.add("restart", lost_at, time.monotonic(), self._step, role, 0)


def _in_order(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.index)
