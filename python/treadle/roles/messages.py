"""What travels between the controller and its workers. A worker answers each order, in turn."""

from dataclasses import dataclass, field

from treadle import channel
from treadle.parallel import crew, wire
from treadle.parallel.secret import secret_of
from treadle.run.stopwatch import Lap


def options(ticket: str) -> channel.Options:
    return channel.Options(timeout=crew.SILENCE_SECONDS, spin=0.0, secret=secret_of(ticket))


@dataclass(frozen=True)
class Invitation:
    """All that one start of a worker needs to form its team and to reach the controller."""

    name: str
    attempt: int
    layout: str
    """`ParallelSettings`, as JSON."""
    cores: int
    exact_cores: bool
    """Whether the recipe asks for them, which outranks OMP_NUM_THREADS."""
    address: str
    ticket: str
    first_rank: int
    """Its place among the run's ranks."""


@dataclass
class Load:
    weights: str
    """`Weights`, as JSON."""
    numerics: str
    """The actor's. A sampler whose own differ records its expert choices."""


@dataclass
class Sample:
    prompts: list[list[int]]
    options: str


@dataclass
class Score:
    prompts: list[list[int]]
    completions: list[list[list[int]]]
    options: str


@dataclass
class MapRing:
    """Buckets of weights are to come through this shared memory, if every rank can map it."""

    path: str
    name: str


@dataclass
class JoinBroadcast:
    """Or else by broadcast from the controller, in the group of this name."""

    name: str
    size: int


@dataclass
class Bucket:
    bucket_bytes: int
    index: int
    offset: int
    size: int


@dataclass
class Commit:
    version: int


@dataclass
class Leave:
    pass


Order = Load | Sample | Score | MapRing | JoinBroadcast | Bucket | Commit | Leave


@dataclass
class Hello:
    address: str
    """Where the worker takes orders."""
    process: int
    host: str


@dataclass
class Reply:
    begin: float = 0.0
    """This and the other times are on the worker's clock."""
    end: float = 0.0
    laps: list[Lap] = field(default_factory=list)
    groups: list[wire.Group] = field(default_factory=list)
    logprobs: list[list[list[float]]] = field(default_factory=list)
    mapped: bool = False


@dataclass
class Ended:
    """From the worker as it fails, or from whoever started the process, once that is gone."""

    reason: str
    by_mistake: bool = False
    """Whether the user's input is the cause, so that another start would meet it again."""


Report = Hello | Reply | Ended | wire.Signalled


@dataclass
class Dismissal:
    failed: bool


KeeperOrder = Invitation | Dismissal
