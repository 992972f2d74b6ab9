"""The controller's line to one start of one worker."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Never

from treadle import channel
from treadle._trace import PeerClock
from treadle.errors import InputError, RankError
from treadle.parallel import crew, wire
from treadle.parallel.secret import new_ticket
from treadle.progress import note
from treadle.roles import messages
from treadle.roles.keeper import Starter
from treadle.roles.messages import Ended, Hello, Order, Reply, Report
from treadle.roles.parts import Part
from treadle.run.stopwatch import Lap

_CAUSE_SECONDS = 1.0  # For word of why a connection broke.


class LostError(Exception):
    """The worker has died or fallen silent. Another start may do better."""


@dataclass
class Post:
    """A worker's place in the run, which outlasts its processes."""

    part: Part
    starter: Starter
    cores: int
    host: str | None = None
    """The controller's address, if the worker may be elsewhere."""
    nearby: bool = True
    """Whether all its ranks have that same address."""
    attempts: int = 0

    def start(self) -> None:
        self.link = Link(self, self.attempts + 1)
        self.attempts += 1


class Link:
    def __init__(self, post: Post, attempt: int) -> None:
        """Starts the worker."""
        part, host = post.part, post.host
        self.part, self.host, self.nearby, self.attempt = part, host, post.nearby, attempt
        self.lost: LostError | None = None
        self.held = ExitStack()
        """What is to be released with the link."""
        ticket = new_ticket() if host else ""
        self._options, self._clock = messages.options(ticket), PeerClock()
        self._inbox = channel.serve(wire.address_on(host), Report, options=self._options)
        self._orders: channel.Sender[Order, Never] | None = None
        layout, address = part.layout.model_dump_json(), self._inbox.address
        post.starter.start(
            messages.Invitation(
                part.name,
                attempt,
                layout,
                post.cores,
                bool(part.cores),
                address,
                ticket,
                part.ranks.start,
            )
        )

    def connect(self) -> None:
        hello = self._next(2 * crew.SILENCE_SECONDS)
        assert isinstance(hello, Hello)
        self._orders = channel.dial(hello.address, Order, options=self._options)
        note(f"{self.part.name} is process {hello.process} on {hello.host}")

    def post(self, order: Order) -> None:
        assert self._orders
        try:
            self._orders.post(order)
        except channel.ChannelError:
            raise self._silence() from None

    def reply(self) -> Reply:
        """To the oldest order that has had none. Its times are still the worker's."""
        reply = self._next(None)
        assert isinstance(reply, Reply)
        return reply

    def ask(self, order: Order) -> Reply:
        """The reply, with its times on this host's clock."""
        sent = time.monotonic()
        self.post(order)
        reply, received = self.reply(), time.monotonic()
        if self.host:
            self._clock.observe(sent, reply.begin, received - (reply.end - reply.begin))
            spans: list[Reply | Lap] = [reply, *reply.laps]
            for span in spans:
                times = (span.begin - self._clock.offset, span.end - self._clock.offset)
                span.begin, span.end = (min(max(moment, sent), received) for moment in times)
        return reply

    def lose(self, reason: str) -> LostError:
        self.lost = self.lost or LostError(reason)
        return self.lost

    def leave(self) -> None:
        """Lets an idle worker part from its followers, which another keeper may have started."""
        with suppress(LostError, InputError, RankError):
            self.post(messages.Leave())
            self._next(crew.SILENCE_SECONDS)

    def close(self) -> None:
        """Ends any other thread's wait."""
        self._inbox.close()
        if self._orders:
            self._orders.close()

    def _next(self, timeout: float | None) -> Hello | Reply:
        try:
            report: Report = self._inbox.recv(timeout)
            while isinstance(report, wire.Signalled):
                if failure := report.pass_on():
                    raise failure
                report = self._inbox.recv(timeout)
        except (channel.ChannelError, TimeoutError):
            raise self._silence() from None
        if isinstance(report, Ended):
            raise InputError(report.reason) if report.by_mistake else self.lose(report.reason)
        return report

    def _silence(self) -> LostError:
        with suppress(channel.ChannelError, TimeoutError):
            while not isinstance(report := self._inbox.recv(_CAUSE_SECONDS), Ended):
                pass
            return self.lose(report.reason)
        return self.lose(f"{self.part.name} rank 0 died or stopped answering")
