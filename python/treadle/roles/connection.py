"""The controller's connection to one start of one worker."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Never

from treadle import channel
from treadle._trace import PeerClock
from treadle.base.errors import InputError, RankError
from treadle.base.progress import note
from treadle.distributed import child
from treadle.distributed.child import Failure, Hello, Signalled
from treadle.recipe.roles import RoleSpec
from treadle.roles import messages
from treadle.roles.messages import Reply, Report, Request, Start
from treadle.roles.worker_process import RemoteWorkerProcesses, WorkerProcess
from treadle.telemetry.rank_timer import RankSpan

_CAUSE_SECONDS = 1.0  # For word of why a connection broke.


class LostError(Exception):
    """The worker has died or fallen silent. Another start may do better."""


@dataclass
class WorkerSlot:
    """A worker's place in the run, which outlasts its processes."""

    spec: RoleSpec
    process: WorkerProcess | RemoteWorkerProcesses
    cores: int
    host: str | None = None
    """The controller's address, if the worker may be elsewhere."""
    is_local: bool = True
    """Whether all its ranks have that same address."""
    attempts: int = 0

    def start(self) -> None:
        self.connection = WorkerConnection(self, self.attempts + 1)
        self.attempts += 1


class WorkerConnection:
    def __init__(self, slot: WorkerSlot, attempt: int) -> None:
        """Starts the worker."""
        spec, host = slot.spec, slot.host
        self.spec, self.host, self.is_local, self.attempt = spec, host, slot.is_local, attempt
        self.lost: LostError | None = None
        self.held = ExitStack()
        """What is to be released with the connection."""
        self._clock = PeerClock()
        self._inbox, self._invitation = child.listen(spec.name, Report, host)
        self._requests: channel.Sender[Request, Never] | None = None
        layout, is_exact = spec.layout.model_dump_json(), bool(spec.cores)
        start = Start(self._invitation, attempt, layout, slot.cores, is_exact, spec.ranks.start)
        slot.process.start(start)

    def connect(self) -> None:
        hello = self._next(2 * child.SILENCE_SECONDS)
        assert isinstance(hello, Hello)
        self._requests = self._invitation.dial(Request, hello.address)
        note(f"{self.spec.name} is process {hello.process} on {hello.host}")

    def post(self, request: Request) -> None:
        assert self._requests
        try:
            self._requests.post(request)
        except channel.ChannelError:
            raise self._silence() from None

    def reply(self) -> Reply:
        """To the oldest request that has had none. Its times are still the worker's."""
        reply = self._next(None)
        assert isinstance(reply, Reply)
        return reply

    def ask(self, request: Request) -> Reply:
        """The reply, with its times on this host's clock."""
        sent = time.monotonic()
        self.post(request)
        reply, received = self.reply(), time.monotonic()
        if self.host:
            self._clock.observe(sent, reply.begin, received - (reply.end - reply.begin))
            spans: list[Reply | RankSpan] = [reply, *reply.rank_spans]
            for span in spans:
                times = (span.begin - self._clock.offset, span.end - self._clock.offset)
                span.begin, span.end = (min(max(moment, sent), received) for moment in times)
        return reply

    def lose(self, reason: str) -> LostError:
        self.lost = self.lost or LostError(reason)
        return self.lost

    def leave(self) -> None:
        """Lets an idle worker part from its followers, which other processes may have started."""
        with suppress(LostError, InputError, RankError):
            self.post(messages.Leave())
            self._next(child.SILENCE_SECONDS)

    def close(self) -> None:
        """Ends any other thread's wait."""
        self._inbox.close()
        if self._requests:
            self._requests.close()

    def _next(self, timeout: float | None) -> Hello | Reply:
        try:
            report: Report = self._inbox.recv(timeout)
            while isinstance(report, Signalled):
                if failure := report.pass_on():
                    raise failure
                report = self._inbox.recv(timeout)
        except (channel.ChannelError, TimeoutError):
            raise self._silence() from None
        if isinstance(report, Failure):
            error = report.error(self.spec.name)
            raise error if report.kind == "input" else self.lose(str(error))
        return report

    def _silence(self) -> LostError:
        with suppress(channel.ChannelError, TimeoutError):
            while not isinstance(report := self._inbox.recv(_CAUSE_SECONDS), Failure):
                pass
            return self.lose(str(report.error(self.spec.name)))
        return self.lose(f"{self.spec.name} rank 0 died or stopped answering")
