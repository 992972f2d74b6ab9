"""A rank other than 0: it makes the calls that its leader relays, and ends when the leader does."""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, Never

from treadle import channel, stopping
from treadle.errors import InputError, RankError
from treadle.parallel import wire
from treadle.parallel.place import Place
from treadle.parallel.seat import ORPHANED, Seat, await_keys, distributed, is_orphan

# A launcher ends every rank when one fails, and the leader has yet to say why.
_LINGER_SECONDS = 2.0

_signals: list[int] = []
"""Those that this rank has got, and has yet to tell its leader of."""


def follow(seat: Seat) -> None:
    """Serves the `Team` that rank 0 leads. Returns if that ends well, or else ends the process."""
    store, address = seat.meet()
    with suppress(distributed().DistError):
        if await_keys(store, ["invitation"]):
            invitation = wire.Invitation(**json.loads(store.get("invitation")))
            with stopping.handling(_signals.append):
                return _serve(invitation, Place(seat.rank, store, address))
    raise RankError(f"{seat.name} rank 0 left before the others had joined it")


def _serve(invitation: wire.Invitation, place: Place) -> None:
    calls = channel.serve(wire.address_on(place.address), wire.Call, options=invitation.options)
    reports = channel.dial(invitation.address, wire.Report, options=invitation.options)
    reports.post(wire.Hello(place.rank, calls.address, socket.gethostname()))
    watch = threading.Thread(target=_watch, args=(reports, invitation.role, place), daemon=True)
    watch.start()
    kept: dict[int, Any] = {0: place}
    try:
        from treadle import engine  # noqa: F401  While the leader does the same.

        while not place.finished:
            _obey(calls.recv(), kept, reports)
    except BaseException as error:
        with suppress(channel.ChannelError):
            reports.post(_failure(place.rank, error))
    # Leaving now would break the peers' connections, and their errors could outrun this one.
    watch.join()
    calls.close()
    kept.clear()
    place.close()


def _obey(call: wire.Call, kept: dict[int, Any], reports: channel.Sender[Any, Never]) -> None:
    for number in call.released:
        del kept[number]
    values = [wire.decode(value, kept) for value in call.arguments]
    count = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[count:], strict=True))
    result = wire.find_verb(call.verb)(*values[:count], **keywords)
    if call.keep_as is not None:
        kept[call.keep_as] = result
    if call.answer:
        reports.post(wire.Answer(kept[0].rank, json.dumps(result)))


def _failure(rank: int, error: BaseException) -> wire.Failure:
    if isinstance(error, channel.ChannelError) or is_symptom(error):
        kind, message = "symptom", str(error)
    elif isinstance(error, InputError | OSError):
        kind, message = "input", str(error)
    elif isinstance(error, MemoryError):
        kind, message = "fault", "out of memory; lower train.micro_batch_tokens or add ranks"
    elif isinstance(error, KeyboardInterrupt):
        kind, message = "fault", "interrupted"
    else:
        kind, message = "fault", "".join(traceback.format_exception(error)).rstrip()
    return wire.Failure(rank, kind, message.encode(errors="backslashreplace").decode())


def is_symptom(error: BaseException) -> bool:
    """Whether the error may only show that another rank has failed."""
    engine = sys.modules.get("treadle._engine")
    return bool(engine and isinstance(error, engine.CommunicationError))


def _watch(reports: channel.Sender[Any, Never], role: str, place: Place) -> None:
    """The channel's own thread keeps the pulse, so neither end needs the GIL to seem alive."""
    reason, interrupted = None, False
    while not reason:
        with suppress(TimeoutError):
            reason = reports.wait_closed(0.25).reason
        interrupted |= signal.SIGINT in (*_signals, *signal.sigpending())
        while _signals:
            with suppress(channel.ChannelError):
                reports.post(wire.Signalled(f"{role} rank {place.rank}", _signals.pop()))
        if not reason and place.address and is_orphan():
            with suppress(channel.ChannelError):
                reports.post(wire.Failure(place.rank, "fault", ORPHANED))
    if place.finished:
        return
    if reason != "peer_closed" and not interrupted and (place.rank == 1 or place.address):
        lost = f"{role} rank 0, the leader, died or stopped answering; rank {place.rank} ends"
        with suppress(OSError):
            os.write(2, f"treadle: error: {lost}\n".encode())
    if place.address:
        time.sleep(_LINGER_SECONDS)
    os._exit(1)  # The main thread may be waiting in a collective.


if __name__ == "__main__":
    if line := sys.stdin.readline():
        with stopping.handling(_signals.append):
            # Ctrl-C stays blocked: the leader shares the terminal, and has it already.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {*stopping.SIGNALS} - {signal.SIGINT})
            _serve(wire.Invitation(**json.loads(line)), Place(int(sys.argv[2])))
    os._exit(0)
