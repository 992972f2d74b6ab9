"""Channels from Python. Delivery under faults is tested in tests/cpp/channel."""

import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest
import treadle
from treadle import _channel
from treadle.base.errors import InputError
from treadle.channel import ChannelError, Credentials, Options, dial, serve

PATIENCE = 60.0
needs_openssl = pytest.mark.skipif(not _channel.has_openssl(), reason="built without OpenSSL")
TRANSPORTS = ["local", "shm", "unix", "tcp", pytest.param("tls", marks=needs_openssl)]


@dataclass
class Stop:
    pass


@dataclass(frozen=True)
class Note:
    sender: int
    index: int
    payload: memoryview


@dataclass(kw_only=True)
class Everything:
    flag: bool
    numbers: list[float]
    name: str | None
    blob: bytes
    items: "list[Stop | Note]"


def options_for(transport):
    return Options(tls=Credentials.generate("127.0.0.1") if transport == "tls" else None)


def python(*arguments, **settings):
    paths = [str(Path(treadle.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=env, text=True, **pipes, **settings)


def script(code, *arguments):
    return python("-c", "from treadle.channel import *\n" + textwrap.dedent(code), *arguments)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_kind_of_field_arrives(transport):
    options = options_for(transport)
    tokens = np.arange(300_000, dtype=np.int32).reshape(3, -1)
    items = [Stop(), Note(np.int64(2), -(2**63), tokens), Note(0, 0, b"")]
    with (
        serve(transport, Everything, options=options) as receiver,
        dial(receiver.address, Everything, options=options) as sender,
    ):
        sender.send(Everything(flag=True, numbers=[0.1, 2], name="é\0", blob=b"\xff", items=items))
        got = receiver.recv(0)
    assert got == Everything(
        flag=True,
        numbers=[0.1, 2.0],
        name="é\0",
        blob=b"\xff",
        items=[Stop(), Note(2, -(2**63), tokens.tobytes()), Note(0, 0, b"")],
    )


def test_the_signature_is_the_one_that_cpp_spells():
    with serve("local", Everything, int) as receiver, pytest.raises(ChannelError) as refusal:
        dial(receiver.address, str).send("hello")
    assert refusal.value.reason == "wrong_type"
    signature = "Everything(bool,[f64],<str|none>,[u8],[<Stop()|Note(i64,i64,part)>])->i64"
    assert f"takes {signature}, not str" in str(refusal.value)


def test_a_union_keeps_each_value_its_type():
    hint = float | int | bool | bytes | memoryview | None
    values = [1.0, 1, True, b"a", memoryview(b"b"), None]
    with serve("local", hint) as receiver, dial(receiver.address, hint) as sender:
        for value in values:
            sender.post(value)
        got = [receiver.recv(PATIENCE) for _ in values]
    assert [(type(value), value) for value in got] == [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("text", "expected Note, not str"),
        (Note(1.5, 0, b""), "Note.sender: expected int, not float"),
        (Note(0, 2**63, b""), "Note.index: an int must fit in 64 bits"),
        (Note(0, 0, [1]), "Note.payload: expected memoryview, not list"),
        (Note(0, 0, np.zeros((4, 4))[:, 1]), "Note.payload: a part must be contiguous"),
    ],
)
def test_a_wrong_value_names_its_field_and_leaves_the_sender_usable(message, complaint):
    with serve("local", Note) as receiver, dial(receiver.address, Note) as sender:
        with pytest.raises(TypeError, match=complaint):
            sender.post(message)
        sender.send(Note(1, 2, b"3"))
        assert receiver.recv(0) == Note(1, 2, b"3")


@dataclass
class Tree:
    children: "list[Tree]"


@pytest.mark.parametrize("hint", [dict[str, int], object, list, list[int] | list[str], Tree])
def test_a_type_that_cannot_travel_is_refused_at_once(hint):
    with pytest.raises(InputError, match=r"cannot|only one kind"):
        serve("local", hint)


def test_mistaken_settings_are_input_errors():
    with pytest.raises(InputError, match="names no transport"):
        serve("udp:1", int)
    with pytest.raises(InputError, match="a secret, or use tls"):
        serve("tcp:0.0.0.0:0", int)
    with pytest.raises(InputError, match="queue_bytes=-1"):
        serve("local", int, options=Options(queue_bytes=-1))
    with pytest.raises(InputError, match="timeout=None"):
        Options(timeout=None)
    serve("local", int, options=Options(queue_bytes=1e6)).close()
    with pytest.raises(InputError, match="no number of seconds"):
        serve("local", int).recv(float("nan"))
    with pytest.raises(InputError, match="no replies"):
        dial("local:1", int).request(1)


def test_secrets_stay_out_of_reprs():
    assert "hush" not in repr(Options(secret="hush", tls=Credentials("a", "hush", "b")))


@needs_openssl
def test_a_wrong_secret_is_refused_and_its_message_returned():
    with serve("tcp", str, options=Options(secret="right")) as receiver:
        bad = dial(receiver.address, str, options=Options(secret="wrong"))
        bad.post("mine")
        assert bad.wait_closed(PATIENCE).reason == bad.status().error.reason == "wrong_secret"
        assert bad.take_undelivered() == ["mine"]
        dial(receiver.address, str, options=Options(secret="right")).send("good")
        assert receiver.recv(0) == "good"
        assert receiver.status().last_refusal.reason == "wrong_secret"


def test_a_pickle_arrives_as_bytes_and_bad_text_not_at_all():
    hostile = pickle.dumps(Stop())
    with serve("unix", str | bytes) as receiver:
        liar = _channel.Sender(receiver.address, "<str|[u8]>", Options())
        # The encoding of choice 0, the string, with bytes that are no UTF-8.
        forged = make_dataclass("Forged", [("choice", bool), ("text", bytes)])
        schema = _channel.Schema(
            forged, [_channel.Schema(kind, [], []) for kind in (bool, bytes)], ["choice", "text"]
        )
        liar.send(schema, forged(False, hostile), None)
        dial(receiver.address, str | bytes).send(hostile)
        assert receiver.recv(PATIENCE) == hostile
        assert liar.wait_closed(PATIENCE).reason == "malformed"


def test_replies_find_their_requests_and_a_dropped_one_is_reported():
    with serve("shm", int, str) as receiver, dial(receiver.address, int, str) as sender:
        first, second = sender.request(1), sender.request(2)
        one, two = receiver.recv(PATIENCE), receiver.recv(PATIENCE)
        two.reply(f"got {two.message}")
        assert second.get(PATIENCE) == "got 2"
        with pytest.raises(TimeoutError):
            first.get(0.01)
        del one
        with pytest.raises(ChannelError, match="dropped the request"):
            first.get(PATIENCE)


def test_a_full_queue_holds_the_sender_until_another_thread_receives():
    options = Options(queue_bytes=1)
    with (
        serve("unix", int, options=options) as receiver,
        dial(receiver.address, int, options=options) as sender,
    ):
        for index in range(3):
            sender.post(index)
        with pytest.raises(TimeoutError, match="not sent"):
            sender.post(-1, timeout=0.05)
        got = []
        reader = threading.Thread(target=lambda: got.extend(receiver.recv() for _ in range(50)))
        reader.start()
        for index in range(3, 50):
            sender.post(index)
        reader.join()
    assert got == list(range(50))


def test_a_posted_buffer_is_borrowed_until_it_is_acknowledged():
    address = f"local:{os.getpid()}-late"
    array = np.full(100_000, 7, dtype=np.uint8)
    watcher = weakref.ref(array)
    with dial(address, memoryview) as sender:
        sender.post(array)
        del array
        assert watcher() is not None
        with serve(address, memoryview) as receiver:
            sender.flush()
            assert watcher() is None
            assert receiver.recv(0) == b"\7" * 100_000


@pytest.mark.parametrize("count", [3, 1100])
def test_large_bytes_arrive_among_parts_however_many_they_are(count):
    rng = np.random.default_rng(count)
    sent = [rng.bytes(size) for size in (0, 5 << 20, *rng.integers(32_700, 34_000, count))]
    kind = list[bytes | memoryview]
    with serve("unix", kind) as receiver, dial(receiver.address, kind) as sender:
        sender.post([memoryview(b"first"), *sent, memoryview(b"last")])
        first, *got, last = receiver.recv(timeout=60)
    assert (first, got, last) == (b"first", sent, b"last")
    assert {type(each) for each in got} == {bytes}


def test_a_killed_receiver_is_an_error_that_returns_the_messages():
    code = "r = serve('shm', int); print(r.address, flush=True); import time; time.sleep(600)"
    with script(code) as child:
        try:
            sender = dial(child.stdout.readline().strip(), int)
            sender.send(1)
        finally:
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            sender.post(2)
            child.kill()
    assert sender.wait_closed(PATIENCE).reason == "lost"
    assert sender.take_undelivered() == [2]


def test_exit_delivers_what_was_posted_despite_a_waiting_thread_and_without_torch():
    code = """
        import sys, threading
        threading.Thread(target=serve("local", int).recv, daemon=True).start()
        dial(sys.argv[1], memoryview).post(b"x" * 5_000_000)
        assert "torch" not in sys.modules
    """
    with serve("tcp", memoryview) as receiver, script(code, receiver.address) as child:
        assert child.communicate(timeout=PATIENCE) == ("", "")
        assert child.returncode == 0
        assert receiver.recv(0) == b"x" * 5_000_000


def test_an_end_that_has_failed_is_quiet_when_python_shuts_down():
    code = """
        sender = dial("unix:@nobody-listens-here", int, options=Options(timeout=0.05))
        sender.post(1)
        sender.wait_closed()
    """
    with script(code) as child:
        assert child.communicate(timeout=PATIENCE) == ("", "")


def test_a_signal_interrupts_a_wait():
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        receiver = serve("local", int)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            receiver.recv()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with script(code) as child:
        assert child.communicate(timeout=PATIENCE) == ("interrupted\n", "")


def bench(*arguments):
    with python("-m", "treadle", "bench", "channels", *arguments) as child:
        return *child.communicate(timeout=10 * PATIENCE), child.returncode


def test_the_benchmark_has_a_row_for_each_transport_mode_and_contender():
    out, _, status = bench("--json", "--sizes", "100000")
    assert status == 0
    rows = json.loads(out)
    transports = ["local", "shm", "unix", "tcp"] + ["tls"] * _channel.has_openssl()
    assert [(row["transport"], row["mode"], row["contender"]) for row in rows] == [
        (transport, mode, contender)
        for transport in transports
        for mode in ("one_in_flight", "round_trip", "stream")
        for contender in ("treadle", "raw")
    ]
    for row in rows:
        moved = row["bytes"] * (2 if row["mode"] == "round_trip" else 1)
        assert row["bytes"] == 100_000
        assert 0 < row["median_s"] <= row["p99_s"]
        assert row["bytes_per_s"] == pytest.approx(moved / row["median_s"])


def test_the_benchmark_prints_a_table():
    out, _, status = bench("--transports", "shm", "--sizes", "1e1")
    assert status == 0
    assert [line.split()[:3] for line in out.splitlines()[:2]] == [
        ["transport", "mode", "bytes"],
        ["shm", "one_in_flight", "10"],
    ]


@pytest.mark.parametrize(
    "arguments",
    [("--transports", "udp"), ("--sizes", "0"), ("--sizes", "1,x"), ("--sizes", "1e18")],
)
def test_the_benchmark_names_a_mistaken_option(arguments):
    out, err, status = bench(*arguments)
    assert (out, status) == ("", 2)
    assert err.startswith(f"treadle: error: {arguments[0]}: ")
