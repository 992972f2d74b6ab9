"""A rank other than 0: it makes the calls that its leader relays, and ends when the leader does."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from treadle import channel
from treadle.base import stopping
from treadle.base.errors import RankError
from treadle.distributed import child, rpc
from treadle.distributed.context import RankContext
from treadle.distributed.launcher import ORPHANED, LaunchInfo, await_keys, distributed, is_orphan

_signals: list[int] = []
"""Those that this rank has got, and has yet to tell its leader of."""


def follow(launch: LaunchInfo) -> None:
    """Serves rank 0's `RankGroup`. Returns if that ends well, or else ends the process."""
    store, address = launch.meet()
    with suppress(distributed().DistError):
        if await_keys(store, ["invitation"]):
            invitation = child.Invitation(**json.loads(store.get("invitation")))
            with stopping.handling(_signals.append):
                return _serve(invitation, RankContext(launch.rank, store, address))
    raise RankError(f"{launch.name} rank 0 left before the others had joined it")


def _serve(invitation: child.Invitation, context: RankContext) -> None:
    reports = invitation.dial(rpc.Report)
    calls = invitation.accept(reports, context.rank, rpc.Call, context.address)
    watch = threading.Thread(target=_watch, args=(reports, invitation.name, context), daemon=True)
    watch.start()
    kept: dict[int, Any] = {0: context}
    try:
        from treadle import engine  # noqa: F401  While the leader does the same.

        while not context.finished:
            _handle(calls.recv(), kept, reports)
    except BaseException as error:
        with suppress(channel.ChannelError):
            reports.post(child.Failure.of(context.rank, error))
    # Leaving now would break the peers' connections, and their errors could outrun this one.
    watch.join()
    calls.close()
    kept.clear()
    context.close()


def _handle(call: rpc.Call, kept: dict[int, Any], reports: child.Reports) -> None:
    for number in call.released:
        del kept[number]
    values = [rpc.decode(value, kept) for value in call.arguments]
    count = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[count:], strict=True))
    result = rpc.find_method(call.method)(*values[:count], **keywords)
    if call.keep_as is not None:
        kept[call.keep_as] = result
    if call.answer:
        reports.post(rpc.Answer(kept[0].rank, json.dumps(result)))


def _watch(reports: child.Reports, role: str, context: RankContext) -> None:
    """The channel's own thread keeps the pulse, so neither end needs the GIL to seem alive."""
    reason, interrupted = None, False
    while not reason:
        with suppress(TimeoutError):
            reason = reports.wait_closed(0.25).reason
        interrupted |= signal.SIGINT in (*_signals, *signal.sigpending())
        while _signals:
            with suppress(channel.ChannelError):
                reports.post(child.Signalled(f"{role} rank {context.rank}", _signals.pop()))
        if not reason and context.address and is_orphan():
            with suppress(channel.ChannelError):
                reports.post(child.Failure(context.rank, ORPHANED))
    if context.finished:
        return
    if reason != "peer_closed" and not interrupted and (context.rank == 1 or context.address):
        lost = f"{role} rank 0, the leader, died or stopped answering; rank {context.rank} ends"
        with suppress(OSError):
            os.write(2, f"treadle: error: {lost}\n".encode())
    if context.address:
        time.sleep(child.LINGER_SECONDS)
    os._exit(1)  # The main thread may be waiting in a collective.


if __name__ == "__main__":
    start = child.read_start(child.Invitation)
    with stopping.handling(_signals.append):
        # Ctrl-C stays blocked: the leader shares the terminal, and has it already.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*stopping.SIGNALS} - {signal.SIGINT})
        _serve(start, RankContext(int(sys.argv[2])))
    os._exit(0)
