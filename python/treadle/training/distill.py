"""On-policy distillation: the student samples, and moves towards the teacher at every token."""

import itertools
from collections.abc import Iterator

from treadle import engine
from treadle.rewards.runners import TrainerState
from treadle.training import on_policy
from treadle.training.estimates import Part
from treadle.training.on_policy import Piece
from treadle.training.schedule import Batch
from treadle.training.stream import MicroBatch
from treadle.training.task import Resources, StepResult


class Distill:
    metric, higher_is_better = "loss", False

    def __init__(self, given: Resources) -> None:
        teacher = given.teacher
        assert given.stream
        assert teacher
        self._data, self._held_out, self._source = given.data, given.held_out, given.source
        self._actor, self._stream, self._train = given.actor, given.stream, given.recipe.train
        beta, temperature = given.recipe.distill.beta, given.recipe.distill.temperature
        self._loss = engine.DistillLoss(teacher.info, beta=beta, temperature=temperature)
        weights = teacher.weights()
        own = [weights.tuning.get(key) for key in ("adapter", "new_rows")]
        self._actor.model.shared.call("load_teacher_head", weights.folder, weights.config, *own)

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        batch = self._stream.take(next(batches), batches, self._data)
        update = self._stream.roles.beside_rewards(
            batch[0].job.step, lambda: self._learn(batch, lr)
        )
        metrics = on_policy.metrics(self._stream, batch, [update])
        return on_policy.result([update], metrics, on_policy.samples(self._source, batch), None)

    def _learn(self, batch: list[MicroBatch], lr: float) -> engine.StepStats:
        step = batch[0].job.step
        pieces = [Piece(micro, range(len(micro.prompts))) for micro in batch]
        update = on_policy.update(self._actor, step, pieces, self._await, self._train_on, lr)
        self._stream.roles.sync(step)
        return update

    def _await(self, micro: MicroBatch) -> None:
        self._stream.accept(micro)
        self._stream.add_reference(micro)

    def _train_on(self, piece: Piece, last: bool) -> None:
        groups = piece.groups_for(self._actor.model.version)
        self._actor.forward_backward(groups, self._loss, last=last)

    def evaluate(self, state: TrainerState, *, by_row: bool) -> Iterator[Part]:
        assert self._held_out
        for micro in itertools.chain.from_iterable(self._stream.evaluation(self._held_out, state)):
            self._stream.add_reference(micro)
            lines = iter(on_policy.samples(self._source, [micro]))
            for groups in ([group] for group in micro.groups) if by_row else [micro.groups]:
                stats = self._actor.evaluate(groups, self._loss, self._train.micro_batch_tokens)
                part = Part.of({"loss": stats.loss}, stats.target_tokens)
                own = itertools.islice(lines, sum(len(group.completions) for group in groups))
                part.samples = [line | {"loss": stats.loss} if by_row else line for line in own]
                part.sums |= on_policy.completion_sums(groups)
                yield part
