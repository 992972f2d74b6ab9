"""A worker's process. It samples or scores as ordered, and ends when the controller does."""

import dataclasses
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Never

from treadle import channel, stopping
from treadle.errors import InputError, RankError
from treadle.model.weights import Weights
from treadle.parallel import crew, wire
from treadle.parallel.follower import follow
from treadle.parallel.seat import Seat
from treadle.parallel.team import Team
from treadle.recipe import ParallelSettings
from treadle.roles import messages
from treadle.roles.messages import Ended, Invitation, Order, Reply, Report
from treadle.roles.weight_sync import Intake, numerics
from treadle.run.stopwatch import Stopwatch

Reports = channel.Sender[Report, Never]
_CONTROLLER = "actor rank 0, the controller,"
_ENDING = threading.Lock()


class Worker:
    def __init__(self, team: Team, seat: Seat | None, host: str | None) -> None:
        self._team, self._seat, self._host = team, seat, host
        self._stopwatch = Stopwatch(team)

    def obey(self, order: Order) -> Reply:
        match order:
            case messages.Load():
                self._model = self._team.load(Weights(**json.loads(order.weights)))
                self._intake = Intake(self._model)
                on_gpu = self._model.device != "cpu"
                self._record_routing = on_gpu or order.numerics != numerics(self._team)
            case messages.Sample():
                return self._sample(order)
            case messages.Score():
                return self._score(order)
            case messages.MapRing():
                return Reply(mapped=self._intake.map_ring(order))
            case messages.JoinBroadcast():
                assert self._seat
                self._intake.join_broadcast(order, self._seat, self._host)
            case messages.Bucket():
                self._intake.take(order)
            case messages.Commit():
                self._intake.commit(order.version)
        return Reply()

    def _sample(self, order: messages.Sample) -> Reply:
        settings = json.loads(order.options) | {"record_routing": self._record_routing}
        with self._stopwatch.lap("sample", self._team.role):
            groups = list(self._model.sample(order.prompts, **settings))
        return Reply(groups=list(map(wire.Group.of, groups)), laps=self._stopwatch.take())

    def _score(self, order: messages.Score) -> Reply:
        from treadle.engine import Completion, Group

        groups = [
            Group(prompt, list(map(Completion, members)))
            for prompt, members in zip(order.prompts, order.completions, strict=True)
        ]
        with self._stopwatch.lap("score", self._team.role):
            logprobs = self._model.score_completions(groups, **json.loads(order.options))
        return Reply(logprobs=logprobs, laps=self._stopwatch.take())


def _lead(invitation: Invitation, seat: Seat | None, host: str | None, reports: Reports) -> None:
    settings = messages.options(invitation.ticket)
    orders = channel.serve(wire.address_on(host), Order, options=settings)
    reports.post(messages.Hello(orders.address, os.getpid(), socket.gethostname()))
    _end_after(reports.wait_closed, invitation.name, _CONTROLLER)
    layout = ParallelSettings.model_validate_json(invitation.layout)
    with Team(
        layout,
        role=invitation.name,
        seat=seat,
        cores=invitation.cores,
        first_rank=invitation.first_rank,
    ) as team:
        from treadle import engine  # noqa: F401  While the controller does the same.

        worker = Worker(team, seat, host)
        while not isinstance(order := orders.recv(), messages.Leave):
            begin = time.monotonic()
            reply = worker.obey(order)
            reply.begin, reply.end = begin, time.monotonic()
            reports.post(reply)
    reports.send(Reply())


def _end_after(wait: Callable[[], Any], name: str, lost: str) -> None:
    """The main thread may be deep in a verb, and nobody is left to want its result."""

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


def _explain(name: str, error: BaseException) -> Ended:
    if isinstance(error, RankError):
        reason = str(error)
    elif isinstance(error, InputError | OSError):
        reason = f"{name}: {error}"
    elif isinstance(error, MemoryError):
        reason = f"{name} ran out of memory"
    else:
        reason = f"{name} failed: {''.join(traceback.format_exception(error)).rstrip()}"
    return Ended(reason.encode(errors="backslashreplace").decode(), isinstance(error, InputError))


def main(invitation: Invitation, seat: Seat | None, host: str | None) -> int:
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from the background.
    for number in stopping.SIGNALS:  # Slurm signals every process, and the step may still need it.
        signal.signal(number, signal.SIG_IGN)
    # Whoever started it holds the other end of the pipe.
    keeper = f"the process that {seat.launcher} started" if seat else _CONTROLLER
    _end_after(lambda: os.read(0, 1), invitation.name, keeper)
    if invitation.exact_cores:
        os.environ.pop("OMP_NUM_THREADS", None)
    if seat:
        seat = dataclasses.replace(seat, name=f"{invitation.name} (start {invitation.attempt})")
    reports = channel.dial(invitation.address, Report, options=messages.options(invitation.ticket))
    try:
        if seat and seat.rank:
            follow(seat)
        else:
            _lead(invitation, seat, host, reports)
    except BaseException as error:
        with suppress(channel.ChannelError, TimeoutError):
            reports.send(_explain(invitation.name, error), crew.SILENCE_SECONDS)
        return 1
    return 0


if __name__ == "__main__":
    if line := sys.stdin.readline():
        invited, seated, at = json.loads(line)
        os._exit(main(Invitation(**invited), seated and Seat(**seated), at))
