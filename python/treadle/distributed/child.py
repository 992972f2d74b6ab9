"""Child processes, be they ranks or workers: their start, their handshake and their errors.

A parent listens, and hands its child an `Invitation`. The child dials that address, listens at one
of its own, and names it in a `Hello`. From then on requests go down, and reports come up.
"""

import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Never, Self, TypeVar

from pydantic import TypeAdapter

from treadle import channel
from treadle.base import stopping
from treadle.base.errors import InputError, RankError
from treadle.distributed.secret import new_ticket, secret_of

T = TypeVar("T")
Process = subprocess.Popen[bytes]
Reports = channel.Sender[Any, Never]

SILENCE_SECONDS = 20.0
"""A process that gives no sign of life for this long has failed."""
LINGER_SECONDS = 2.0
"""A launcher ends every process when one fails, so a child lets its parent say why first."""


def spawn(
    module: str, *arguments: object, start: object = None, env: Mapping[str, str] = {}, **popen: Any
) -> Process:
    """Runs a module with the stop signals blocked. It gets any `start` from `read_start`."""
    # -P and the path make it import this very package, whatever lies in the working folder.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    path = {"PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in sys.path)}
    if start:
        popen |= {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "bufsize": 0}
    with stopping.held_back():
        process = subprocess.Popen(command, env={**os.environ, **env, **path}, **popen)
    if process.stdin:
        with suppress(BrokenPipeError):
            process.stdin.write(TypeAdapter(type(start)).dump_json(start) + b"\n")
    return process


def read_start(kind: type[T]) -> T:
    if not (line := sys.stdin.readline()):  # The parent has died.
        os._exit(0)
    return TypeAdapter(kind).validate_json(line)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", which is how the system ends a process when memory runs out" * (status == -9)
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}{hint}"


@dataclass
class Hello:
    rank: int
    address: str
    """Where the child takes requests."""
    host: str
    process: int


@dataclass(frozen=True)
class Invitation:
    """All that a child needs to reach its parent, and the settings of their channels."""

    name: str
    ticket: str
    silence: float
    address: str = ""

    def serve(self, kind: Any, host: str | None) -> channel.Receiver[Any]:
        """At a free address that other hosts can reach; without a host, for this user alone."""
        address = "unix" if host is None else f"tcp:[{host}]:0" if ":" in host else f"tcp:{host}:0"
        return channel.serve(address, kind, options=self._options)

    def dial(self, kind: Any, address: str = "") -> Reports:
        """The parent, unless another address is given."""
        return channel.dial(address or self.address, kind, options=self._options)

    def accept(self, reports: Reports, rank: int, kind: Any, host: str | None) -> Any:
        """Says hello, and returns the receiver of the parent's requests."""
        requests = self.serve(kind, host)
        reports.post(Hello(rank, requests.address, socket.gethostname(), os.getpid()))
        return requests

    @property
    def _options(self) -> channel.Options:
        return channel.Options(timeout=self.silence, spin=0.0, secret=secret_of(self.ticket))


def listen(name: str, kind: Any, host: str | None) -> tuple[channel.Receiver[Any], Invitation]:
    """`host` is the parent's address, if a child may be elsewhere."""
    invitation = Invitation(name, new_ticket() if host else "", SILENCE_SECONDS)
    inbox = invitation.serve(kind, host)
    return inbox, replace(invitation, address=inbox.address)


@dataclass
class Failure:
    rank: int
    message: str
    kind: str = "fault"
    """Or input, a user's mistake; system, such as a full disk; or symptom, a broken connection."""

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        kind, message = "fault", str(error)
        if isinstance(error, channel.ChannelError) or is_symptom(error):
            kind = "symptom"
        elif isinstance(error, InputError | OSError):
            kind = "input" if isinstance(error, InputError) else "system"
        elif isinstance(error, MemoryError):
            message = "out of memory; lower train.micro_batch_tokens or add ranks"
        elif isinstance(error, KeyboardInterrupt):
            message = "interrupted"
        elif not isinstance(error, RankError):
            message = "".join(traceback.format_exception(error)).rstrip()
        return cls(rank, message.encode(errors="backslashreplace").decode(), kind)

    def error(self, name: str) -> InputError | RankError:
        """What the parent raises for its child of this name."""
        message = self.message if self.message.startswith(name) else f"{name}: {self.message}"
        return InputError(message) if self.kind in ("input", "system") else RankError(message)


def is_symptom(error: BaseException) -> bool:
    """Whether the error may only show that another rank has failed."""
    engine = sys.modules.get("treadle._engine")
    return bool(engine and isinstance(error, engine.CommunicationError))


@dataclass
class Signalled:
    """A process was told to stop, which only the controller can do without loss."""

    who: str
    number: int

    def pass_on(self) -> RankError | None:
        """Gives an error if there is nothing to save, so that the run simply ends."""
        if stopping.pass_on(self.number, self.who):
            return None
        return RankError(f"{self.who} got {signal.Signals(self.number).name}")
