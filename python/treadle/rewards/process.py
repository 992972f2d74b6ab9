"""A process for the functions that a recipe names, which can be ended whatever they do.

It lives as long as they are used, so their state lasts from call to call.
"""

import fcntl
import io
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from types import ModuleType
from typing import Any

from treadle.base import stopping
from treadle.base.errors import InputError, naming
from treadle.distributed import child
from treadle.rewards.host import Host, Named, Programs
from treadle.rewards.host_link import HostLink, serve_host
from treadle.rewards.lookup import Description, describe_named, find_function
from treadle.rewards.runners import Caller, Outcome

_LEAVING_SECONDS = 2.0


class RewardProcess:
    def __init__(self, names: Sequence[str], hosted: Named | None, seconds: float) -> None:
        """`descriptions` are of the reward functions in `names`, and then of what is `hosted`."""
        self._names, self._hosted = list(names), hosted
        self._end: Callable[[], object] | None = None
        self.descriptions, self.programs = self._start(), Programs([], None)
        if not hosted:
            return
        with naming("grpo.environment" if hosted.environment else "grpo.tools"):
            try:
                self.programs = self.ask_host("describe").result(seconds)
            except TimeoutError:
                self._kill()
                raise InputError(f"timed out after {seconds:g} s (grpo.reward_timeout)") from None

    def ask_host(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of `Host`, from any thread."""
        return self._link.ask(method, *arguments)

    def _start(self) -> list[Description]:
        (self._pipe, theirs), (to_host, hosts) = Pipe(), Pipe()
        lifeline, held = os.pipe()
        descriptors = (theirs.fileno(), hosts.fileno(), lifeline)
        self._link = HostLink(to_host)
        with theirs, hosts:
            # In a session of its own, Ctrl-C spoils no result, and all that it starts ends with it.
            self._process = child.spawn(
                __name__, *descriptors, pass_fds=descriptors, start_new_session=True
            )
        os.close(lifeline)
        self._end = weakref.finalize(self, _end, self._process, self._pipe, held)
        reply = self._ask((self._names, self._hosted), None)
        if isinstance(reply, list):
            return reply
        self.close()
        raise InputError(reply.failure if isinstance(reply, Outcome) else reply)

    def close(self) -> None:
        """The next call starts it again."""
        if self._end:
            self._end()
            self._end = None

    def call(
        self, index: int, arguments: dict[str, Any], logs: list[str], seconds: float
    ) -> Outcome:
        if not self._end:
            self._start()
        outcome: Outcome = self._ask((index, arguments, logs), seconds)
        return outcome if outcome.seconds < seconds else Outcome(timed_out=True)

    def _ask(self, request: object, seconds: float | None) -> Any:
        try:
            self._pipe.send(request)
            deadline = seconds and time.monotonic() + seconds
            while self._await_message(deadline):
                kind, content = self._pipe.recv()
                if kind == "reply":
                    return content
                if kind == "signal":
                    stopping.pass_on(content, "a reward function")
                else:
                    with suppress(OSError):
                        getattr(sys, kind).write(content)
        except (EOFError, ConnectionError):
            self.close()
            ending = child.describe_exit(self._process.returncode)
            return Outcome(failure=f"ended its process, which {ending}")
        except BaseException:
            self._kill()
            raise
        self._link.end("a reward function has timed out (grpo.reward_timeout), in the same process")
        self._kill()
        return Outcome(timed_out=True)

    def _await_message(self, deadline: float | None) -> bool:
        """A process that it has forked may hold the pipe open after its end."""
        while deadline is None or (left := deadline - time.monotonic()) > 0:
            if self._pipe.poll(0.5 if deadline is None else min(0.5, left)):
                return True
            if self._process.poll() is not None:
                raise EOFError
        return False

    def _kill(self) -> None:
        self._process.kill()
        self.close()


def _end(process: subprocess.Popen[bytes], pipe: Connection, lifeline: int) -> None:
    """It gets a moment to flush its files."""
    pipe.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LEAVING_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    os.close(lifeline)


class _Relay(io.TextIOWrapper):
    """What the functions print goes wherever the run's own output does, as in a notebook."""

    def __init__(self, descriptor: int, send: Callable[[str], None]) -> None:
        super().__init__(io.FileIO(descriptor, "w", closefd=False), write_through=True)
        self._send, self._owner = send, os.getpid()

    def write(self, text: str) -> int:
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._send(text)
                return len(text)
        return super().write(text)


def serve(descriptor: int, hosts: int, lifeline: int) -> None:
    """The process's own main function."""
    # The kernel ends this process group when the run's end of the lifeline closes.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(descriptor, False)
    os.set_inheritable(hosts, False)
    pipe, lock, signals = Connection(descriptor), threading.RLock(), list[int]()

    def send(kind: str, content: object) -> None:
        with lock:
            pipe.send((kind, content))

    send_beside: Callable[[str, object], None] = send

    def show(kind: str, text: str) -> None:
        """The first pipe is read only while a reward function is called."""
        (send if threading.current_thread() is threading.main_thread() else send_beside)(kind, text)

    sys.stdout, sys.stderr = _Relay(1, partial(show, "stdout")), _Relay(2, partial(show, "stderr"))
    with suppress(EOFError, ConnectionError), stopping.handling(signals.append):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stopping.SIGNALS)
        (names, hosted), modules = pipe.recv(), dict[str, ModuleType]()
        try:
            with naming("grpo.reward"):
                functions = [find_function(name, modules) for name in names]
            if hosted:
                send_beside = serve_host(Host(hosted, modules), Connection(hosts))
        except InputError as error:
            return send("reply", str(error))
        send("reply", [describe_named(n, modules) for n in names + (hosted.all if hosted else [])])
        caller = Caller()
        while True:
            index, arguments, logs = pipe.recv()
            outcome = caller.call(functions[index], arguments, logs)
            while signals:
                send("signal", signals.pop())
            send("reply", outcome)


if __name__ == "__main__":
    serve(*[int(sys.argv.pop(1)) for _ in range(3)])
