"""How the roles on one host share its cores."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treadle.distributed.cores import available_cores
from treadle.recipe.roles import RoleSpec


@dataclass(frozen=True)
class Machine:
    """What one process may run on."""

    host: str
    processors: list[int]
    cores: int

    @classmethod
    def here(cls) -> Self:
        return cls(socket.gethostname(), sorted(os.sched_getaffinity(0)), available_cores())

    def overlaps(self, other: "Machine") -> bool:
        return self.host == other.host and not set(self.processors).isdisjoint(other.processors)


def cores_of(spec: RoleSpec, specs: Sequence[RoleSpec], machines: Sequence[Machine]) -> int:
    """What the role asks for, or else its ranks' share of what is left on its leader's machine."""
    home = machines[spec.ranks.start]

    def present(other: RoleSpec) -> int:
        return sum(home.overlaps(machines[rank]) for rank in other.ranks)

    left = home.cores - sum(other.cores or 0 for other in specs if present(other))
    sharers = sum(present(other) for other in specs if not other.cores)
    return spec.cores or max(1, left * present(spec) // sharers)
