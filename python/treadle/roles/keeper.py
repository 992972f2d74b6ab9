"""Starts a worker's process, reports its end, and starts it again when invited to."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from treadle import channel, stopping
from treadle.errors import RankError
from treadle.parallel import crew, wire
from treadle.parallel.seat import ORPHANED, Seat, is_orphan
from treadle.roles.messages import Dismissal, Ended, Invitation, KeeperOrder, Report, options

# A launcher ends every process when one fails, and the controller has yet to say why.
_LINGER_SECONDS = 2.0


class Starter(Protocol):
    def start(self, invitation: Invitation) -> None:
        """Ends what it started before."""

    def dismiss(self, *, failed: bool) -> None: ...


class Keeper:
    """Of a child process: a whole worker, or with a `seat` one of its ranks, reached at `host`."""

    def __init__(self, seat: Seat | None = None, host: str | None = None) -> None:
        self._seat, self._host = seat, host
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self, invitation: Invitation) -> None:
        self.dismiss(failed=False)
        # In a group of its own it is deaf to Ctrl-C, and can be ended with its followers.
        with stopping.held_back():
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle.roles.worker", invitation.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,
                bufsize=0,
            )
        seat = self._seat and dataclasses.asdict(self._seat)
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([vars(invitation), seat, self._host]).encode() + b"\n")
        threading.Thread(target=self._watch, args=(process, invitation), daemon=True).start()

    def dismiss(self, *, failed: bool) -> None:
        process, self._process = self._process, None
        if process:
            self._end(process)

    def _end(self, process: "subprocess.Popen[bytes]") -> int:
        with self._lock:
            if process.returncode is None:  # Until it is waited for, no other can get its number.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                assert process.stdin
                process.stdin.close()
            return process.wait()

    def _watch(self, process: "subprocess.Popen[bytes]", invitation: Invitation) -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        status = self._end(process)
        if process is self._process and status:
            _report(invitation, Ended(f"{self.name(invitation)} {crew.ending(status)}"))

    def name(self, invitation: Invitation) -> str:
        return f"{invitation.name} rank {self._seat.rank if self._seat else 0}"


def _report(invitation: Invitation, report: Report) -> None:
    with (
        suppress(channel.ChannelError),
        channel.dial(invitation.address, Report, options=options(invitation.ticket)) as reports,
    ):
        reports.post(report)


class DistantKeepers:
    """The controller's hold on the launcher's processes that keep one worker's ranks."""

    def __init__(self, addresses: Sequence[str], ticket: str) -> None:
        self._senders = [channel.dial(a, KeeperOrder, options=options(ticket)) for a in addresses]

    def start(self, invitation: Invitation) -> None:
        for rank, sender in enumerate(self._senders):
            try:
                sender.post(invitation)
            except channel.ChannelError:
                raise RankError(
                    f"{invitation.name} rank {rank} cannot be started again: "
                    "its host, or the process that the launcher started there, is gone"
                ) from None

    def dismiss(self, *, failed: bool) -> None:
        for sender in self._senders:
            with suppress(channel.ChannelError, TimeoutError):
                sender.send(Dismissal(failed), _LINGER_SECONDS if failed else None)
            sender.close()


def keep(keeper: Keeper, orders: channel.Receiver[KeeperOrder]) -> None:
    """The work of a launcher's process that has a worker's seat."""
    signals: list[int] = []
    try:
        order = orders.recv(timeout=3 * crew.SILENCE_SECONDS)
        with stopping.handling(signals.append):
            while isinstance(order, Invitation):
                keeper.start(invitation := order)
                name = keeper.name(invitation)
                while not (following := _next_order(orders, name)):
                    if signals:
                        _report(invitation, wire.Signalled(name, signals.pop()))
                order = following
    except (channel.ChannelError, TimeoutError):
        raise RankError("actor rank 0, the controller, died or stopped answering") from None
    finally:
        keeper.dismiss(failed=False)
        orders.close()
    if order.failed:
        time.sleep(_LINGER_SECONDS)
        raise RankError("actor rank 0, the controller, has ended the run; its log says why")


def _next_order(orders: channel.Receiver[KeeperOrder], name: str) -> KeeperOrder | None:
    try:
        return orders.recv(timeout=0.25)
    except TimeoutError:
        return None
    finally:
        if is_orphan():  # It is the cause, even if the controller has noticed first and left.
            raise RankError(f"{name}: {ORPHANED}") from None
