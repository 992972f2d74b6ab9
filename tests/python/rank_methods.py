"""Methods for the tests of RankGroup. Followers import this module."""

import os
import time
import weakref
import zlib
from datetime import timedelta

from treadle.base.errors import InputError
from treadle.distributed.rpc import method

_ALIVE = weakref.WeakSet()


class Tally:
    total = 0

    def add(self, amount):
        self.total += amount


@method
def make_tally():
    _ALIVE.add(tally := Tally())
    return tally


@method
def totals():
    return sorted(tally.total for tally in _ALIVE)


@method
def pid():
    return os.getpid()


@method
def threads():
    from treadle import engine

    return engine.num_threads()


@method
def echo(value):
    return value


@method
def checksum(data):
    return None if data is None else zlib.crc32(data)


@method
def fields(rows):
    def plain(value):
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if type(value).__name__ in ("Example", "Group", "Completion"):
            return {name: plain(getattr(value, name)) for name in dir(value) if name[0] != "_"}
        return repr(value)

    return plain(rows)


@method
def sum_of_ranks(context, needed, timeout=60, absent=None):
    """In each group that holds this rank, found by its name as the engine finds it."""
    import torch
    from treadle import engine

    sums = []
    context.make_groups(needed, 60)
    for name in context.group_names.values():
        if context.rank == absent:
            time.sleep(600)
        value = torch.tensor([context.rank])
        work = torch._C._distributed_c10d._resolve_process_group(name).allreduce(value)
        try:
            work.wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            raise engine.CommunicationError(str(error)) from None
        sums.append(value.item())
    return sums


@method
def misbehave(context, rank, how):
    if context.rank != rank:
        return
    if how == "input":
        raise InputError("no such file here")
    time.sleep(600) if how == "sleep" else {}[how]
