"""The leader's supervisor starts its followers, calls them, and notices their end."""

import json
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Never

from treadle import channel
from treadle.base.errors import InputError, RankError
from treadle.distributed import child, launcher, rpc

_FOLLOWER = "treadle.distributed.follower"
_HELLO_SECONDS = 40.0
_GRACE_SECONDS = 1.0  # For the leader to meet the same mistake by itself.
_LEAVING_SECONDS = 10.0
_WAKE = signal.SIGRTMIN + 3


class RankFailed(BaseException):
    """Unwinds the leader after a failure. Not an Exception, so that no reward function takes it."""


class Supervisor:
    """Ranks 1 to size - 1. `host` is the leader's address if some of them may be elsewhere."""

    def __init__(self, role: str, size: int, host: str | None) -> None:
        self._role, self._ranks = role, range(1, size)
        self._inbox, self._invitation = child.listen(role, rpc.Report, host)
        self._processes: dict[int, child.Process] = {}
        self._senders: dict[int, channel.Sender[rpc.Call, Never]] = {}
        self._hosts: dict[int, str] = {}
        self._answers: dict[int, Any] = {}
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._symptoms: dict[int, str] = {}
        self._hello_by = self._answers_by = self._cause_by = math.inf
        self.failure: InputError | RankError | None = None
        self._in_main = threading.current_thread() is threading.main_thread()
        if self._in_main:
            self._old_handler = signal.signal(_WAKE, self._on_wake)
        threading.Thread(target=self._watch, name="treadle-supervisor", daemon=True).start()

    def invite(self) -> child.Invitation:
        """What a follower needs in order to say hello, which is expected from now on."""
        self._hello_by = time.monotonic() + _HELLO_SECONDS
        return self._invitation

    def start_processes(self, env: dict[str, str]) -> None:
        for rank in self._ranks:
            process = child.spawn(_FOLLOWER, self._role, rank, start=self.invite(), env=env)
            self._processes[rank] = process
            assert process.stdin
            process.stdin.close()

    def await_all(self) -> None:
        self._await(self._senders)

    def post(self, call: rpc.Call) -> None:
        self._to_all(lambda sender: sender.post(call))

    def flush(self) -> None:
        """Waits until the buffers that were posted have arrived, and so may change."""
        self._to_all(lambda sender: sender.flush())

    def _to_all(self, action: Callable[[channel.Sender[rpc.Call, Never]], None]) -> None:
        self.await_all()
        for rank in self._ranks:
            try:
                action(self._senders[rank])
            except channel.ChannelError as error:
                self.suspect(0, str(error))
                raise RankFailed from None

    def answers(self, timeout: float) -> list[Any]:
        self._answers_by = time.monotonic() + timeout
        self._await(self._answers)
        with self._changed:
            self._answers_by = math.inf
            return [self._answers.pop(rank) for rank in self._ranks]

    def suspect(self, rank: int, message: str) -> None:
        """Notes a broken connection, which is the failure only if no cause shows in time."""
        with self._changed:
            self._symptoms.setdefault(rank, message)
            self._cause_by = min(self._cause_by, time.monotonic() + 1.15 * child.SILENCE_SECONDS)

    def diagnosis(self) -> InputError | RankError:
        """Waits for the failure that `RankFailed` or a symptom has announced."""
        while True:
            with suppress(RankFailed), self._changed:
                self._changed.wait_for(lambda: self.failure)
                assert self.failure
                return self.failure

    def close(self) -> None:
        self._closed.set()
        self._dismiss()
        if self._in_main:
            signal.signal(_WAKE, self._old_handler or signal.SIG_IGN)

    def _dismiss(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
        self._inbox.close()
        for sender in list(self._senders.values()):
            sender.close()
        for process in list(self._processes.values()):
            process.wait()

    def _await(self, by_rank: dict[int, Any]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or len(by_rank) == len(self._ranks))
        if self.failure:
            raise RankFailed

    def _name(self, rank: int) -> str:
        elsewhere = rank in self._hosts and rank not in self._processes
        return f"{self._role} rank {rank}" + (f" on {self._hosts[rank]}" if elsewhere else "")

    def _on_wake(self, *_: object) -> None:
        if self.failure and not self._closed.is_set():
            raise RankFailed

    def _watch(self) -> None:
        failure = None
        while not failure:
            report = None
            with suppress(TimeoutError, channel.ChannelError):
                report = self._inbox.recv(timeout=0.2)
            if self._closed.is_set():
                return
            with self._changed:
                self.failure = failure = self._take(report) if report else self._casualty()
                self._changed.notify_all()
        self._stop_leader(failure)

    def _take(self, report: rpc.Report) -> InputError | RankError | None:
        if isinstance(report, child.Hello):
            self._hosts[report.rank] = report.host
            self._senders[report.rank] = self._invitation.dial(rpc.Call, report.address)
            self._senders[report.rank].post(rpc.PULSE)  # A sender connects on its first message.
        elif isinstance(report, rpc.Answer):
            self._answers[report.rank] = json.loads(report.json)
        elif isinstance(report, child.Signalled):
            return report.pass_on()
        elif report.kind == "symptom":
            self.suspect(report.rank, report.message)
        else:
            return report.error(self._name(report.rank))
        return None

    def _casualty(self) -> RankError | None:
        if launcher.is_orphan():
            return RankError(f"{self._name(0)}: {launcher.ORPHANED}")
        for rank in self._ranks:
            process, sender = self._processes.get(rank), self._senders.get(rank)
            lost = sender.status().error if sender else time.monotonic() > self._hello_by
            if process:
                with suppress(subprocess.TimeoutExpired):
                    # A process closes its sockets a moment before it can be waited for.
                    status = process.wait(bool(lost))
                    return RankError(f"{self._name(rank)} {child.describe_exit(status)}")
            if lost:
                how = "stopped answering" if process else "died or stopped answering"
                return RankError(f"{self._name(rank)} {how}")
        return self._overdue()

    def _overdue(self) -> RankError | None:
        """Every rank is alive, so one that neither answers nor complains is the one awaited."""
        now = time.monotonic()
        if self._symptoms:
            silent = [rank for rank in (0, *self._ranks) if rank not in self._symptoms]
            if silent and now < self._cause_by:
                return None
            rank, message = next(iter(self._symptoms.items()))
            suspects = f"{self._stuck(silent)}; " if silent else ""
            return RankError(f"{suspects}{self._name(rank)}: {message}")
        late = [rank for rank in self._ranks if rank not in self._answers]
        if late and now > self._answers_by:
            return RankError(f"{self._stuck(late)}: no answer came within parallel.timeout")
        return None

    def _stuck(self, ranks: list[int]) -> str:
        more = f" (or one of {len(ranks) - 4} more)" if len(ranks) > 4 else ""
        return f"{' or '.join(map(self._name, ranks[:4]))}{more} seems stuck"

    def _stop_leader(self, failure: InputError | RankError) -> None:
        """A dead peer frees the leader from a collective, and a signal from Python code."""
        for process in list(self._processes.values()):
            process.kill()
        if self._closed.wait(_GRACE_SECONDS):
            return
        if self._in_main:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
        if not self._closed.wait(_LEAVING_SECONDS):
            with suppress(OSError):
                os.write(2, f"treadle: error: {failure}\n".encode())
            self._dismiss()
            os._exit(2 if isinstance(failure, InputError) else 1)
