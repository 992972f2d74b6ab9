"""Typed channels: many senders, one receiver, between threads, processes or hosts.

A message is a bool, int, float, str, bytes, memoryview or None, or a list, union or dataclass of
those. A memoryview field takes any contiguous buffer and travels from where it lies. Nothing is
pickled. Timeouts are in seconds and raise TimeoutError. docs/channels.md has the rest.
"""

import dataclasses
import numbers
import types
import typing
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Never, Self, TypeVar, overload

from treadle import _channel
from treadle._channel import ChannelError, Schema
from treadle.base.errors import InputError

__all__ = [
    "ChannelError", "Credentials", "Options", "Pending", "Receiver", "Request", "Sender", "dial",
    "serve",
]  # fmt: skip

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Credentials:
    """PEM text: this end's certificate and key, and the certificates that may vouch for a peer."""

    certificate: str
    key: str = field(repr=False)
    authority: str

    @classmethod
    def generate(cls, *hosts: str) -> Self:
        """Fresh credentials for receivers on `hosts`, which trust only their other holders."""
        return cls(*_channel.make_credentials(hosts))


@dataclass(frozen=True, kw_only=True)
class Options:
    timeout: float = 30.0
    """A peer that gives no sign of life for this long is lost. A slow one never is."""
    spin: float = 50e-6
    """How long a waiting call spins before it sleeps."""
    queue_bytes: int = 64 << 20
    """Bounds what this end has sent without acknowledgement, and what waits for `recv`."""
    max_message_bytes: int = 2 << 30
    """The largest message, or reply, that this end accepts."""
    secret: str = field(default="", repr=False)
    """Both ends prove that they know it. It never travels."""
    tls: Credentials | None = None

    def __post_init__(self) -> None:
        for name in ("timeout", "spin", "queue_bytes", "max_message_bytes"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < 2**62:
                raise InputError(f"{name}={value!r} should be a finite number of at least 0")
            if name.endswith("bytes"):
                object.__setattr__(self, name, int(float(value)))
        if not isinstance(self.secret, str | bytes) or not isinstance(self.tls, Credentials | None):
            raise InputError("secret should be a str, and tls Credentials or None")


class SenderStatus(NamedTuple):
    error: ChannelError | None  # Why the sender has closed; None while it is active.
    connected: bool
    acknowledged: int
    queued_bytes: int
    reconnections: int


class ReceiverStatus(NamedTuple):
    closed: bool
    senders: int
    queued_bytes: int
    refusals: int
    last_refusal: ChannelError | None


Core = TypeVar("Core", _channel.Sender, _channel.Receiver)


class _End(Generic[Core]):
    _core: Core

    def __init__(
        self, core: type[Core], address: str, message: object, reply: object, options: Options
    ) -> None:
        self._message = _schema(message)
        self._reply = None if reply is None else _schema(reply)
        signature = self._message.signature + (f"->{self._reply.signature}" if self._reply else "")
        self._linger = options.timeout
        self._core = core(address, signature, options)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all that this end has queued has reached the other."""
        self._core.flush(timeout)

    def close(self) -> None:
        """Does not wait. Leaving a `with` block without an exception flushes first."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self.flush()
        finally:
            self.close()

    def __del__(self) -> None:
        if hasattr(self, "_core"):
            try:
                with suppress(ChannelError, TimeoutError):
                    self.flush(self._linger)
            finally:
                self.close()


class Sender(_End[_channel.Sender], Generic[T, R]):
    """A sender that fails closes for good, and its calls raise the ChannelError that closed it."""

    def post(self, message: T, timeout: float | None = None) -> None:
        """Queues a message, waiting only while the queue is full."""
        self._core.post(self._message, message, timeout)

    def send(self, message: T, timeout: float | None = None) -> None:
        """Returns once the message is in the receiver's queue. A timeout does not retract it."""
        self._core.send(self._message, message, timeout)

    def request(self, message: T, timeout: float | None = None) -> "Pending[R]":
        """Posts a message that the receiver is to answer."""
        if self._reply is None:
            raise InputError("this channel has no replies; pass `reply` to serve and dial")
        return Pending(self, self._core.request(self._message, message, timeout), self._reply)

    def status(self) -> SenderStatus:
        return SenderStatus(*self._core.status())

    def wait_closed(self, timeout: float | None = None) -> ChannelError:
        return self._core.wait_closed(timeout)

    def take_undelivered(self) -> list[T]:
        """Once closed: what was never acknowledged, in order. The first few may have arrived."""
        return self._core.take_undelivered(self._message)


class Pending(Generic[R]):
    """A reply that is on its way."""

    def __init__(self, sender: Sender[Any, R], ticket: _channel.Ticket, schema: Schema) -> None:
        self._sender, self._ticket, self._schema = sender, ticket, schema

    def get(self, timeout: float | None = None) -> R:
        reply: R = self._ticket.wait(self._schema, timeout)
        return reply


class Request(Generic[T, R]):
    """A message that may be answered once. Dropping it unanswered gives its sender an error."""

    def __init__(self, message: T, path: _channel.ReturnPath, schema: Schema) -> None:
        self.message, self._path, self._schema = message, path, schema

    def reply(self, value: R, timeout: float | None = None) -> None:
        self._path.reply(self._schema, value, timeout)


class Receiver(_End[_channel.Receiver], Generic[T]):
    @property
    def address(self) -> str:
        """What senders dial."""
        return self._core.address

    def recv(self, timeout: float | None = None) -> T:
        """The next message. A sender that vanishes raises ChannelError (`lost`) here, once."""
        message, path = self._core.recv(self._message, timeout)
        item: T = message if self._reply is None else Request(message, path, self._reply)  # type: ignore[assignment]
        return item

    def status(self) -> ReceiverStatus:
        return ReceiverStatus(*self._core.status())


_DEFAULTS = Options()


@overload
def serve(address: str, message: type[T], *, options: Options = ...) -> Receiver[T]: ...
@overload
def serve(
    address: str, message: type[T], reply: type[R], *, options: Options = ...
) -> Receiver[Request[T, R]]: ...
@overload
def serve(
    address: str, message: object, reply: object = ..., *, options: Options = ...
) -> Receiver[Any]: ...
def serve(
    address: str, message: object, reply: object = None, *, options: Options = _DEFAULTS
) -> Receiver[Any]:
    """Listens for `message` values; with a `reply` type, each comes inside a Request."""
    return Receiver(_channel.Receiver, address, message, reply, options)


@overload
def dial(address: str, message: type[T], *, options: Options = ...) -> Sender[T, Never]: ...
@overload
def dial(
    address: str, message: type[T], reply: type[R], *, options: Options = ...
) -> Sender[T, R]: ...
@overload
def dial(
    address: str, message: object, reply: object = ..., *, options: Options = ...
) -> Sender[Any, Any]: ...
def dial(
    address: str, message: object, reply: object = None, *, options: Options = _DEFAULTS
) -> Sender[Any, Any]:
    """Connects on the first message; the receiver then has `options.timeout` to appear."""
    return Sender(_channel.Sender, address, message, reply, options)


def _schema(hint: object, within: tuple[object, ...] = ()) -> Schema:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in (types.NoneType, bool, int, float, str, bytes, memoryview):
        return Schema(hint, [], [])
    if origin is list and len(arguments) == 1:
        return Schema(list, [_schema(arguments[0], within)], [])
    if origin in (typing.Union, types.UnionType):
        if sum(typing.get_origin(argument) is list for argument in arguments) > 1:
            raise InputError(f"{hint}: a union can hold only one kind of list")
        return Schema(None, [_schema(argument, within) for argument in arguments], [])
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if hint in within:
            raise InputError(f"{hint.__name__} contains itself, which a message cannot")
        hints = typing.get_type_hints(hint)
        names = [member.name for member in dataclasses.fields(hint) if member.init]
        return Schema(hint, [_schema(hints[name], (*within, hint)) for name in names], names)
    raise InputError(
        f"{hint!r} cannot travel on a channel; use bool, int, float, str, bytes or memoryview, "
        "or a list[...], union or dataclass of those"
    )
