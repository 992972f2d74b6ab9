"""A request to save and leave, from a signal or an error. A second Ctrl-C overrides it."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from treadle.base.errors import InputError, WorkerError
from treadle.base.progress import note

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_Kinds = type[Exception] | tuple[type[Exception], ...]
_ECHO_SECONDS = 0.2  # A wrapper may pass on the Ctrl-C that the terminal has sent to both.
_UNWINDING_SECONDS = 1.0

is_program = False
"""Whether the process is the command line's own, and so may be ended without unwinding."""

_taken: list[signal.Signals] = []
_deferring: list["Stop"] = []
_forking = threading.local()


class StepGivenUpError(Exception):
    """A stop was requested during an evaluation, or before a step had changed a weight."""


def _default(number: int) -> Callable[..., object] | signal.Handlers:
    return signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL


@contextmanager
def handling(handler: Callable[[int], object]) -> Iterator[list[signal.Signals]]:
    """Takes those of the signals that the program neither ignores nor handles itself."""
    in_main = threading.current_thread() is threading.main_thread()
    free = [n for n in SIGNALS if in_main and signal.getsignal(n) is _default(n)]
    _taken.extend(free)
    try:
        for number in free:
            signal.signal(number, lambda got, _: handler(got))
        yield free
    finally:
        if free:
            _give_back()


def _give_back() -> None:
    while _taken:
        number = _taken.pop()
        signal.signal(number, _default(number))


@contextmanager
def held_back() -> Iterator[None]:
    """A process that is started in the block has the signals blocked from its first instruction."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _taken)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A reward function's pool ends its processes with SIGTERM, which is not meant for the run."""
    if _taken:
        _give_back()
        signal.set_wakeup_fd(-1)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def pass_on(number: int, who: str) -> bool:
    """Takes a signal that another process of the run got. False unless a run here is training."""
    for stop in _deferring[:]:
        stop.request(number, who)
    return bool(_deferring)


class Stop:
    """Once `defer` is called, a signal only sets `requested`, and takes effect after the block.

    The block then raises KeyboardInterrupt, or SystemExit for any signal but Ctrl-C.
    """

    def __init__(self) -> None:
        self.cancel: Callable[[], None] | None = None
        """Ends the engine's method in hand, from any thread."""
        self._number, self._committed = 0, 0
        self._failure: InputError | WorkerError | None = None
        self._announced = self._insisted = False
        self._lock, self._held = threading.Lock(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._held.close()
        if error is None and self._number:
            is_ctrl_c = self._number == signal.SIGINT
            raise KeyboardInterrupt if is_ctrl_c else SystemExit(128 + self._number)

    @property
    def requested(self) -> bool:
        return bool(self._number or self._failure)

    @property
    def failure(self) -> InputError | WorkerError | None:
        """None after a signal, which also reaches a reward's processes and may be the cause."""
        return None if self._number else self._failure

    @contextmanager
    def saving_on(self, kinds: _Kinds, step: int) -> Iterator[None]:
        """Such an error leaves the weights whole, so it gives the step up as a signal would."""
        try:
            yield
        except kinds as error:
            if isinstance(error, WorkerError):
                self._failure = self._failure or error
            elif not self._failure:
                self._failure = InputError(f"{f'step {step}' if step else 'evaluation'}: {error}")
                self._failure.__cause__ = error.__cause__
            self.give_up_if_requested(step)
            raise

    def defer(self, cancel: Callable[[], None]) -> None:
        self.cancel = cancel
        _deferring.append(self)
        self._held.callback(_deferring.remove, self)
        if not (taken := self._held.enter_context(handling(self._on_signal))):
            return
        # Python runs a handler only between methods, so a thread hears of each signal as it comes.
        source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in (source, sink):
            self._held.callback(os.close, end)
        watch = threading.Thread(target=self._watch, args=(source, taken), daemon=True)
        watch.start()
        self._held.callback(watch.join)
        self._held.callback(os.write, sink, b"\0")
        self._held.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink))

    def request(self, number: int, who: str = "") -> None:
        self._number = self._number or number
        if not self._announced:
            self._announced = True
            name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
            way_out = "; Ctrl-C again leaves at once" * (number == signal.SIGINT)
            note(f"{name}{who and f' at {who}'}: saving the last whole step{way_out}")

    def give_up_if_requested(self, step: int) -> None:
        """Step 0 is an evaluation, which can always be given up."""
        with self._lock:
            if self.requested and not 0 < step <= self._committed:
                raise StepGivenUpError

    def commit_to(self, step: int) -> None:
        """The last chance to give the step up: it is about to change the weights."""
        with self._lock:
            if self.requested and step > self._committed:
                raise StepGivenUpError
            self._committed = step

    def _on_signal(self, number: int) -> None:
        self._number = self._number or number
        if self._insisted:
            self._insisted = False
            raise KeyboardInterrupt

    def _watch(self, source: int, taken: list[signal.Signals]) -> None:
        waiting, last_ctrl_c = select.poll(), 0.0
        waiting.register(source, select.POLLIN)
        while waiting.poll() and (number := os.read(source, 1)[0]):
            if number not in taken:
                continue
            if number == signal.SIGINT:
                if last_ctrl_c and time.monotonic() - last_ctrl_c > _ECHO_SECONDS:
                    self._insist()
                last_ctrl_c = time.monotonic()
            self.request(number)

    def _insist(self) -> None:
        """Whatever is left half written has a temporary name, and the next start removes it."""
        self._insisted, deadline = True, time.monotonic() + _UNWINDING_SECONDS
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        while self._insisted:
            if cancel := self.cancel:
                cancel()
            time.sleep(0.02)
            if is_program and self._insisted and time.monotonic() > deadline:
                with suppress(OSError):
                    show_cursor = b"\x1b[?25h\n" * os.isatty(2)
                    os.write(2, show_cursor + b"treadle: interrupted\n")
                os._exit(130)
