"""What travels between a leader and its followers. Nothing is pickled."""

import importlib
import json
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from treadle import channel, stopping
from treadle.errors import RankError
from treadle.parallel.secret import secret_of

if TYPE_CHECKING:
    from treadle import engine

F = TypeVar("F", bound=Callable[..., Any])
_VERBS: dict[str, Callable[..., Any]] = {}


def verb(function: F) -> F:
    """Lets a team run a top-level function of an importable module on all its ranks."""
    _VERBS[verb_name(function)] = function
    return function


def verb_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__name__}"


def find_verb(name: str) -> Callable[..., Any]:
    if name not in _VERBS:
        importlib.import_module(name.partition(":")[0])
    return _VERBS[name]


@dataclass
class Example:
    ids: list[int]
    labels: list[int]


@dataclass
class Completion:
    ids: list[int]
    logprobs: list[float]
    entropy: list[float]
    finish_reason: str
    advantage: float
    ref_logprobs: list[float]


@dataclass
class Group:
    """An `engine.Group` that a channel can carry."""

    prompt: list[int]
    completions: list[Completion]
    index: int
    weight_version: int | None
    routing: bytes

    @classmethod
    def of(cls, group: "engine.Group") -> Self:
        members = [
            Completion(*(getattr(member, name) for name in Completion.__dataclass_fields__))
            for member in group.completions
        ]
        return cls(group.prompt, members, group.index, group.weight_version, group.routing)

    def restore(self) -> "engine.Group":
        from treadle import engine

        members = [engine.Completion(()) for _ in self.completions]
        for member, fields in zip(members, self.completions, strict=True):
            for name, value in vars(fields).items():
                setattr(member, name, value)
        return engine.Group(
            self.prompt,
            members,
            index=self.index,
            weight_version=self.weight_version,
            routing=self.routing,
        )


@dataclass
class Handle:
    """Stands for an object of which every rank keeps its own."""

    number: int


@dataclass
class Loss:
    settings: str


Value = str | memoryview | Handle | Loss | list[Example | Group]  # A str holds JSON.


def encode(value: Any) -> Value:
    from treadle import engine

    if isinstance(value, Handle):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return memoryview(value)
    if isinstance(value, engine.GrpoLoss):
        return Loss(json.dumps(vars(value)["_settings"]))
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], engine.Example):
            return [Example(row.ids, row.labels) for row in value]
        if isinstance(value[0], engine.Group):
            return [Group.of(group) for group in value]
    return json.dumps(value, default=lambda path: str(Path(path).absolute()))


def decode(value: Value, kept: Mapping[int, Any]) -> Any:
    from treadle import engine

    if isinstance(value, Handle):
        return kept[value.number]
    if isinstance(value, Loss):
        return engine.GrpoLoss(**json.loads(value.settings))
    if isinstance(value, list):
        return [
            row.restore() if isinstance(row, Group) else engine.Example(row.ids, row.labels)
            for row in value
        ]
    return value if isinstance(value, memoryview) else json.loads(value)


@dataclass
class Call:
    verb: str
    arguments: list[Value]
    keywords: list[str]
    """The names of the last arguments."""
    keep_as: int | None
    """The handle of the result."""
    answer: bool
    released: list[int]
    """Handles that the leader has dropped since its last call."""


@dataclass
class Hello:
    rank: int
    address: str
    """Where the follower takes calls."""
    host: str


@dataclass
class Answer:
    rank: int
    json: str


@dataclass
class Failure:
    rank: int
    kind: str
    """input, a user's mistake; symptom, a broken collective; or fault."""
    message: str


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


Report = Hello | Answer | Failure | Signalled


@dataclass(frozen=True)
class Invitation:
    """All that a follower needs to reach its leader."""

    role: str
    address: str
    ticket: str
    silence: float

    @property
    def options(self) -> channel.Options:
        return channel.Options(timeout=self.silence, spin=0.0, secret=secret_of(self.ticket))


def address_on(host: str | None) -> str:
    """Any free address that other hosts can reach; without a host, one for this user alone."""
    return "unix" if host is None else f"tcp:[{host}]:0" if ":" in host else f"tcp:{host}:0"


@verb
def pulse() -> None:
    pass


PULSE = Call(verb_name(pulse), [], [], None, False, [])
