"""What travels between the controller and its workers. A worker answers each request, in turn."""

from dataclasses import dataclass, field

from treadle.distributed.child import Failure, Hello, Invitation, Signalled
from treadle.distributed.launcher import LaunchInfo
from treadle.telemetry.rank_timer import RankSpan


@dataclass(frozen=True)
class Start:
    """All that one start of a worker needs to form its group and to reach the controller."""

    invitation: Invitation
    attempt: int
    layout: str
    """`ParallelSettings`, as JSON."""
    cores: int
    exact_cores: bool
    """Whether the recipe asks for them, which outranks OMP_NUM_THREADS."""
    first_rank: int
    """Its place among the run's ranks."""
    launch: LaunchInfo | None = None
    """Under a launcher, the process is this rank of the worker, and is reached at `host`."""
    host: str | None = None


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
class OpenSampler:
    options: str


@dataclass
class Advance:
    """One pass of that sampler."""

    submitted: str
    """As JSON, like the reply's `draws`."""
    aborted: list[int]


@dataclass
class Score:
    groups: bytes
    """From `engine.serialize`."""
    method: str
    """That of `engine.Model` which gives them back with its scores."""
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
    port: int
    """That of the controller's store on loopback, where no launcher has one."""
    between_devices: bool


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


Request = (
    Load
    | Sample
    | OpenSampler
    | Advance
    | Score
    | MapRing
    | JoinBroadcast
    | Bucket
    | Commit
    | Leave
)


@dataclass
class Reply:
    begin: float = 0.0
    """This and the other times are on the worker's clock."""
    end: float = 0.0
    rank_spans: list[RankSpan] = field(default_factory=list)
    groups: bytes = b""
    mapped: bool = False
    draws: str = ""
    version: int = 0
    devices: list[str] = field(default_factory=list)


Report = Hello | Reply | Failure | Signalled


@dataclass
class Shutdown:
    failed: bool


ProcessCommand = Start | Shutdown
