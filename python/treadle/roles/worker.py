"""A worker's process. It samples or scores on request, and ends when the controller does."""

import dataclasses
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from treadle import channel
from treadle.base import stopping
from treadle.distributed import child
from treadle.distributed.follower import follow
from treadle.distributed.group import RankGroup
from treadle.distributed.launcher import LaunchInfo
from treadle.model.distributed import DistributedModel
from treadle.model.weights import Weights
from treadle.recipe.sections import ParallelSettings
from treadle.roles import messages
from treadle.roles.messages import Reply, Report, Request, Start
from treadle.roles.weight_sync import WeightReceiver, numerics
from treadle.telemetry.rank_timer import RankTimer

_CONTROLLER = "actor rank 0, the controller,"
_ENDING = threading.Lock()


class Worker:
    def __init__(self, rank_group: RankGroup, launch: LaunchInfo | None, host: str | None) -> None:
        self._rank_group, self._launch, self._host = rank_group, launch, host
        self._timer = RankTimer(rank_group)

    def handle(self, request: Request) -> Reply:
        match request:
            case messages.Load():
                weights = Weights(**json.loads(request.weights))
                self._model = DistributedModel(self._rank_group, weights)
                self._receiver = WeightReceiver(self._model)
                on_gpu, own = self._model.device != "cpu", numerics(self._rank_group, weights.dtype)
                self._record_routing = on_gpu or request.numerics != own
                return Reply(devices=self._model.devices)
            case messages.Sample():
                return self._sample(request)
            case messages.OpenSampler():
                options = json.loads(request.options) | {"record_routing": self._record_routing}
                self._advance = self._model.sampler(**options)
                return Reply(version=self._model.version)
            case messages.Advance():
                draws = self._advance(json.loads(request.submitted), request.aborted)
                return Reply(draws=json.dumps(draws))
            case messages.Score():
                return self._score(request)
            case messages.MapRing():
                return Reply(mapped=self._receiver.map_ring(request))
            case messages.JoinBroadcast():
                self._receiver.join_broadcast(request, self._launch, self._host)
            case messages.Bucket():
                self._receiver.take(request)
            case messages.Commit():
                self._receiver.commit(request.version)
        return Reply()

    def _sample(self, request: messages.Sample) -> Reply:
        from treadle.engine import serialize

        settings = json.loads(request.options) | {"record_routing": self._record_routing}
        with self._timer.span("sample", self._rank_group.role):
            groups = list(self._model.sample(request.prompts, **settings))
        return Reply(groups=serialize(groups), rank_spans=self._timer.take())

    def _score(self, request: messages.Score) -> Reply:
        from treadle.engine import deserialize, serialize

        groups = deserialize(request.groups)
        with self._timer.span("score", self._rank_group.role):
            groups = self._model.shared.call(request.method, groups, **json.loads(request.options))
        return Reply(groups=serialize(groups), rank_spans=self._timer.take())


def _lead(start: Start, launch: LaunchInfo | None, reports: child.Reports) -> None:
    requests, name = start.invitation.accept(reports, 0, Request, start.host), start.invitation.name
    _end_after(reports.wait_closed, name, _CONTROLLER)
    layout = ParallelSettings.model_validate_json(start.layout)
    with RankGroup(
        layout, role=name, launch=launch, cores=start.cores, first_rank=start.first_rank
    ) as rank_group:
        from treadle import engine  # noqa: F401  While the controller does the same.

        worker = Worker(rank_group, launch, start.host)
        while not isinstance(request := requests.recv(), messages.Leave):
            begin = time.monotonic()
            reply = worker.handle(request)
            reply.begin, reply.end = begin, time.monotonic()
            reports.post(reply)
    reports.send(Reply())


def _end_after(wait: Callable[[], Any], name: str, lost: str) -> None:
    """The main thread may be deep in a method, and nobody is left to want its result."""

    def watch() -> None:
        dismissed = getattr(wait(), "reason", None) == "peer_closed"
        with _ENDING, suppress(OSError):
            try:
                if not dismissed:
                    os.write(2, f"treadle: error: {lost} is gone; {name} ends\n".encode())
            finally:
                os.killpg(os.getpid(), signal.SIGKILL)  # This process and its followers.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(start: Start) -> int:
    name, launch = start.invitation.name, start.launch
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from the background.
    for number in stopping.SIGNALS:  # Slurm signals every process, and the step may still need it.
        signal.signal(number, signal.SIG_IGN)
    # Whoever started it holds the other end of the pipe.
    parent = f"the process that {launch.launcher} started" if launch else _CONTROLLER
    _end_after(lambda: os.read(0, 1), name, parent)
    if start.exact_cores:
        os.environ.pop("OMP_NUM_THREADS", None)
    if launch:
        launch = dataclasses.replace(launch, name=f"{name} (start {start.attempt})")
    reports = start.invitation.dial(Report)
    try:
        if launch and launch.rank:
            follow(launch)
        else:
            _lead(start, launch, reports)
    except BaseException as error:
        with suppress(channel.ChannelError, TimeoutError):
            reports.send(child.Failure.of(0, error), child.SILENCE_SECONDS)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(child.read_start(Start)))
