"""The leader's hold on its followers: starting them, calling them, and noticing their end."""

import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Never

from treadle import channel, stopping
from treadle.errors import InputError, RankError
from treadle.parallel import seat, wire
from treadle.parallel.secret import new_ticket

SILENCE_SECONDS = 20.0
"""A rank that gives no sign of life for this long has failed."""
_HELLO_SECONDS = 40.0
_GRACE_SECONDS = 1.0  # For the leader to meet the same mistake by itself.
_LEAVING_SECONDS = 10.0
_WAKE = signal.SIGRTMIN + 3


class Broken(BaseException):
    """Unwinds the leader after a failure. Not an Exception, so that no reward function takes it."""


class Crew:
    """Ranks 1 to size - 1. `host` is the leader's address if some of them may be elsewhere."""

    def __init__(self, role: str, size: int, host: str | None) -> None:
        self._role, self._ranks = role, range(1, size)
        invitation = wire.Invitation(role, "", new_ticket() if host else "", SILENCE_SECONDS)
        self._inbox = channel.serve(wire.address_on(host), wire.Report, options=invitation.options)
        self._invitation = dataclasses.replace(invitation, address=self._inbox.address)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._senders: dict[int, channel.Sender[wire.Call, Never]] = {}
        self._hosts: dict[int, str] = {}
        self._answers: dict[int, Any] = {}
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._symptoms: dict[int, str] = {}
        self._hello_by = self._answers_by = self._cause_by = math.inf
        self.failure: InputError | RankError | None = None
        self._in_main = threading.current_thread() is threading.main_thread()
        if self._in_main:
            self._old_handler = signal.signal(_WAKE, self._on_wake)
        threading.Thread(target=self._watch, name="treadle-crew", daemon=True).start()

    def invite(self) -> str:
        """What a follower needs in order to say hello, which is expected from now on."""
        self._hello_by = time.monotonic() + _HELLO_SECONDS
        return json.dumps(vars(self._invitation))

    def start_processes(self, environment: dict[str, str]) -> None:
        # -P and the path make them import this very package, whatever lies in the working folder.
        command = [sys.executable, "-P", "-m", "treadle.parallel.follower", self._role]
        environment = environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with stopping.held_back():
            for rank in self._ranks:
                process = subprocess.Popen(
                    [*command, str(rank)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=environment,
                )
                self._processes[rank] = process
                assert process.stdin
                with suppress(BrokenPipeError), process.stdin as pipe:
                    pipe.write(f"{self.invite()}\n".encode())

    def await_all(self) -> None:
        self._await(self._senders)

    def post(self, call: wire.Call) -> None:
        self._to_all(lambda sender: sender.post(call))

    def flush(self) -> None:
        """Waits until the buffers that were posted have arrived, and so may change."""
        self._to_all(lambda sender: sender.flush())

    def _to_all(self, action: Callable[[channel.Sender[wire.Call, Never]], None]) -> None:
        self.await_all()
        for rank in self._ranks:
            try:
                action(self._senders[rank])
            except channel.ChannelError as error:
                self.suspect(0, str(error))
                raise Broken from None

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
            self._cause_by = min(self._cause_by, time.monotonic() + 1.15 * SILENCE_SECONDS)

    def diagnosis(self) -> InputError | RankError:
        """Waits for the failure that `Broken` or a symptom has announced."""
        while True:
            with suppress(Broken), self._changed:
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
            raise Broken

    def _name(self, rank: int) -> str:
        elsewhere = rank in self._hosts and rank not in self._processes
        return f"{self._role} rank {rank}" + (f" on {self._hosts[rank]}" if elsewhere else "")

    def _on_wake(self, *_: object) -> None:
        if self.failure and not self._closed.is_set():
            raise Broken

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

    def _take(self, report: wire.Report) -> InputError | RankError | None:
        if isinstance(report, wire.Hello):
            self._hosts[report.rank] = report.host
            options = self._invitation.options
            self._senders[report.rank] = channel.dial(report.address, wire.Call, options=options)
            self._senders[report.rank].post(wire.PULSE)  # A sender connects on its first message.
        elif isinstance(report, wire.Answer):
            self._answers[report.rank] = json.loads(report.json)
        elif isinstance(report, wire.Signalled):
            return report.pass_on()
        elif report.kind == "symptom":
            self.suspect(report.rank, report.message)
        else:
            kind = InputError if report.kind == "input" else RankError
            return kind(f"{self._name(report.rank)}: {report.message}")
        return None

    def _casualty(self) -> RankError | None:
        if seat.is_orphan():
            return RankError(f"{self._name(0)}: {seat.ORPHANED}")
        for rank in self._ranks:
            process, sender = self._processes.get(rank), self._senders.get(rank)
            lost = sender.status().error if sender else time.monotonic() > self._hello_by
            if process:
                with suppress(subprocess.TimeoutExpired):
                    # A process closes its sockets a moment before it can be waited for.
                    return RankError(f"{self._name(rank)} {ending(process.wait(bool(lost)))}")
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


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", which is how the system ends a process when memory runs out" * (status == -9)
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}{hint}"
