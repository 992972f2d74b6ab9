"""One command as all the roles: it starts them, or gives each of a launcher's processes one."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from treadle.base.errors import InputError, RankError, naming
from treadle.distributed import child
from treadle.distributed.follower import follow
from treadle.distributed.group import RankGroup, require_room, run_on_ranks
from treadle.distributed.launcher import LaunchInfo, await_keys, distributed, find_launch
from treadle.distributed.secret import new_ticket
from treadle.model.weights import Weights
from treadle.recipe.roles import REFERENCE, RoleSpec, role_specs
from treadle.recipe.schema import Recipe
from treadle.roles.connection import WorkerSlot
from treadle.roles.cores import Machine, cores_of
from treadle.roles.messages import ProcessCommand
from treadle.roles.pool import Pool
from treadle.roles.worker_process import RemoteWorkerProcesses, WorkerProcess, serve_commands

Pools = dict[str, Pool]
"""By role, the workers that have processes of their own."""


def run_on_roles(recipe: Recipe, lead: Callable[[RankGroup, Pools], None]) -> None:
    """Calls `lead` in the controller's process. In another of a launcher's, serves until then."""
    specs, launch = role_specs(recipe), find_launch()
    if len(specs) == 1:
        run_on_ranks(recipe.parallel, lambda rank_group: lead(rank_group, {}))
    elif launch:
        _take_role(specs, launch, lead)
    else:
        require_room(specs[-1].ranks.stop, f"the roles take {specs[-1].ranks.stop}")
        machines = [Machine.here()] * specs[-1].ranks.stop
        slots = [
            WorkerSlot(spec, WorkerProcess(), cores_of(spec, specs, machines)) for spec in specs[1:]
        ]
        cores = cores_of(specs[0], specs, machines)
        with RankGroup(recipe.parallel, cores=cores) as rank_group, _pools(slots) as pools:
            lead(rank_group, pools)


def check_layouts(recipe: Recipe, weights: Weights, teacher: Weights | None) -> None:
    """Refuses a role's layout that does not fit its model, in the words of its own section."""
    weights.process_groups(recipe.parallel.for_engine())
    layouts = {spec.role: spec.layout for spec in role_specs(recipe)[1:]}
    for role, layout in layouts.items():
        try:
            (teacher if teacher and role == REFERENCE else weights).process_groups(
                layout.for_engine()
            )
        except InputError as error:
            raise InputError(str(error).replace("parallel.", f"{role}.")) from None
    if teacher and REFERENCE not in layouts:
        with naming(
            "unless distill.placement=disaggregated, the teacher is divided as the student"
        ):
            teacher.process_groups(recipe.parallel.for_engine())


@contextmanager
def _pools(slots: Sequence[WorkerSlot]) -> Iterator[Pools]:
    by_role = defaultdict(list)
    for slot in slots:
        by_role[slot.spec.role].append(slot)
    with ExitStack() as stack:
        pools = {role: stack.enter_context(Pool(own)) for role, own in by_role.items()}
        for slot in slots:
            slot.start()  # Now, so that the workers import torch while the controller does.
        yield pools


def _take_role(
    specs: list[RoleSpec], launch: LaunchInfo, lead: Callable[[RankGroup, Pools], None]
) -> None:
    if launch.size != specs[-1].ranks.stop:
        wanted = ", ".join(f"{len(spec.ranks)} for {spec.name}" for spec in specs)
        raise InputError(
            f"{launch.launcher} started a world of {launch.size}, but the roles take "
            f"{specs[-1].ranks.stop}: {wanted}; start that many processes, or change the sizes"
        )
    store, host = dataclasses.replace(launch, name="the run's").meet()
    spec = next(spec for spec in specs if launch.rank in spec.ranks)
    own = dataclasses.replace(launch, rank=spec.ranks.index(launch.rank), size=len(spec.ranks))
    if launch.rank == 0:
        store.set("ticket", new_ticket())
    (ticket,) = _read(store, ["ticket"])
    invitation = child.Invitation(spec.name, ticket, child.SILENCE_SECONDS)
    entry = {"machine": vars(Machine.here()), "host": host}
    if spec is not specs[0]:
        commands = invitation.serve(ProcessCommand, host)
        store.set(f"rank/{launch.rank}", json.dumps(entry | {"commands": commands.address}))
        return serve_commands(WorkerProcess(own, host), commands)
    store.set(f"rank/{launch.rank}", json.dumps(entry))
    if launch.rank:
        return follow(own)

    ranks = list(map(json.loads, _read(store, [f"rank/{rank}" for rank in range(launch.size)])))
    machines = [Machine(**other["machine"]) for other in ranks]
    slots = [
        WorkerSlot(
            worker,
            RemoteWorkerProcesses([ranks[rank]["commands"] for rank in worker.ranks], invitation),
            cores_of(worker, specs, machines),
            host,
            is_local=all(ranks[rank]["host"] == host for rank in worker.ranks),
        )
        for worker in specs[1:]
    ]
    cores = cores_of(spec, specs, machines)
    with RankGroup(spec.layout, launch=own, cores=cores) as rank_group, _pools(slots) as pools:
        lead(rank_group, pools)


def _read(store: Any, keys: list[str]) -> list[str]:
    try:
        if await_keys(store, keys):
            return [value.decode() for value in store.multi_get(keys)]
    except distributed().DistError:
        pass
    raise RankError("a process of the run left before it had taken its role")
