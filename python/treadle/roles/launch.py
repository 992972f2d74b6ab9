"""One command as all the roles: it starts them on this host, or seats a launcher's processes."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from treadle import channel
from treadle.errors import InputError, RankError
from treadle.model.weights import Weights
from treadle.parallel import wire
from treadle.parallel.follower import follow
from treadle.parallel.launch import run_on_team
from treadle.parallel.seat import Seat, await_keys, distributed, find_seat
from treadle.parallel.secret import new_ticket
from treadle.parallel.team import Team, require_room
from treadle.recipe import Recipe
from treadle.roles import messages
from treadle.roles.keeper import DistantKeepers, Keeper, keep
from treadle.roles.link import Post
from treadle.roles.parts import Machine, Part, cores_of, parts_of
from treadle.roles.pool import Pool

Pools = dict[str, Pool]
"""By role, the workers that have processes of their own."""


def run_on_roles(recipe: Recipe, lead: Callable[[Team, Pools], None]) -> None:
    """Calls `lead` in the controller's process. In another of a launcher's, serves until then."""
    parts, seat = parts_of(recipe), find_seat()
    if len(parts) == 1:
        run_on_team(recipe.parallel, lambda team: lead(team, {}))
    elif seat:
        _take_seat(parts, seat, lead)
    else:
        require_room(parts[-1].ranks.stop, f"the roles take {parts[-1].ranks.stop}")
        machines = [Machine.here()] * parts[-1].ranks.stop
        posts = [Post(part, Keeper(), cores_of(part, parts, machines)) for part in parts[1:]]
        cores = cores_of(parts[0], parts, machines)
        with Team(recipe.parallel, cores=cores) as team, _pools(posts) as pools:
            lead(team, pools)


def check_layouts(recipe: Recipe, weights: Weights) -> None:
    """Refuses a role's layout that does not fit the model, in the words of its own section."""
    weights.process_groups(recipe.parallel.for_engine())
    for role, layout in {part.role: part.layout for part in parts_of(recipe)[1:]}.items():
        try:
            weights.process_groups(layout.for_engine())
        except InputError as error:
            raise InputError(str(error).replace("parallel.", f"{role}.")) from None


@contextmanager
def _pools(posts: Sequence[Post]) -> Iterator[Pools]:
    by_role = defaultdict(list)
    for post in posts:
        by_role[post.part.role].append(post)
    with ExitStack() as stack:
        pools = {role: stack.enter_context(Pool(own)) for role, own in by_role.items()}
        for post in posts:
            post.start()  # Now, so that the workers import torch while the controller does.
        yield pools


def _take_seat(parts: list[Part], seat: Seat, lead: Callable[[Team, Pools], None]) -> None:
    if seat.size != parts[-1].ranks.stop:
        wanted = ", ".join(f"{len(part.ranks)} for {part.name}" for part in parts)
        raise InputError(
            f"{seat.launcher} started a world of {seat.size}, but the roles take "
            f"{parts[-1].ranks.stop}: {wanted}; start that many processes, or change the sizes"
        )
    store, host = dataclasses.replace(seat, name="the run's").meet()
    part = next(part for part in parts if seat.rank in part.ranks)
    own = dataclasses.replace(seat, rank=part.ranks.index(seat.rank), size=len(part.ranks))
    if seat.rank == 0:
        store.set("ticket", new_ticket())
    (ticket,) = _read(store, ["ticket"])
    entry = {"machine": vars(Machine.here()), "host": host}
    if part is not parts[0]:
        settings = messages.options(ticket)
        orders = channel.serve(wire.address_on(host), messages.KeeperOrder, options=settings)
        store.set(f"seat/{seat.rank}", json.dumps(entry | {"keeper": orders.address}))
        return keep(Keeper(own, host), orders)
    store.set(f"seat/{seat.rank}", json.dumps(entry))
    if seat.rank:
        return follow(own)

    seats = list(map(json.loads, _read(store, [f"seat/{rank}" for rank in range(seat.size)])))
    machines = [Machine(**other["machine"]) for other in seats]
    posts = [
        Post(
            worker,
            DistantKeepers([seats[rank]["keeper"] for rank in worker.ranks], ticket),
            cores_of(worker, parts, machines),
            host,
            nearby=all(seats[rank]["host"] == host for rank in worker.ranks),
        )
        for worker in parts[1:]
    ]
    cores = cores_of(part, parts, machines)
    with Team(part.layout, seat=own, cores=cores) as team, _pools(posts) as pools:
        lead(team, pools)


def _read(store: Any, keys: list[str]) -> list[str]:
    try:
        if await_keys(store, keys):
            return [value.decode() for value in store.multi_get(keys)]
    except distributed().DistError:
        pass
    raise RankError("a process of the run left before it had taken its role")
