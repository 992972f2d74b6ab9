"""Starts and restarts a worker's process, here or through a process that a launcher started."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from treadle import channel
from treadle.base import stopping
from treadle.base.errors import RankError
from treadle.distributed import child
from treadle.distributed.launcher import ORPHANED, LaunchInfo, is_orphan
from treadle.roles.messages import ProcessCommand, Report, Shutdown, Start


class WorkerProcess:
    """A whole worker, or with a `launch` one of its ranks, which is reached at `host`."""

    def __init__(self, launch: LaunchInfo | None = None, host: str | None = None) -> None:
        self._launch, self._host = launch, host
        self.rank = launch.rank if launch else 0
        self._process: child.Process | None = None
        self._lock = threading.Lock()

    def start(self, start: Start) -> None:
        """Ends what it started before."""
        self.dismiss(failed=False)
        start, name = replace(start, launch=self._launch, host=self._host), start.invitation.name
        # In a group of its own it is deaf to Ctrl-C, and can be ended with its followers.
        self._process = child.spawn("treadle.roles.worker", name, start=start, process_group=0)
        arguments = (self._process, start.invitation)
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def dismiss(self, *, failed: bool) -> None:
        process, self._process = self._process, None
        if process:
            self._end(process)

    def _end(self, process: child.Process) -> int:
        with self._lock:
            if process.returncode is None:  # Until it is waited for, no other can get its number.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                assert process.stdin
                process.stdin.close()
            return process.wait()

    def _watch(self, process: child.Process, invitation: child.Invitation) -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        status = self._end(process)
        if process is self._process and status:
            reason = f"{invitation.name} rank {self.rank} {child.describe_exit(status)}"
            _report(invitation, child.Failure(self.rank, reason))


def _report(invitation: child.Invitation, report: Report) -> None:
    with suppress(channel.ChannelError), invitation.dial(Report) as reports:
        reports.post(report)


class RemoteWorkerProcesses:
    """The controller's side of the launcher's processes that each start one rank of a worker."""

    def __init__(self, addresses: Sequence[str], invitation: child.Invitation) -> None:
        self._senders = [invitation.dial(ProcessCommand, address) for address in addresses]

    def start(self, start: Start) -> None:
        for rank, sender in enumerate(self._senders):
            try:
                sender.post(start)
            except channel.ChannelError:
                raise RankError(
                    f"{start.invitation.name} rank {rank} cannot be started again: "
                    "its host, or the process that the launcher started there, is gone"
                ) from None

    def dismiss(self, *, failed: bool) -> None:
        for sender in self._senders:
            with suppress(channel.ChannelError, TimeoutError):
                sender.send(Shutdown(failed), child.LINGER_SECONDS if failed else None)
            sender.close()


def serve_commands(process: WorkerProcess, commands: channel.Receiver[ProcessCommand]) -> None:
    """The work of a launcher's process that has a worker's rank."""
    signals: list[int] = []
    try:
        command = commands.recv(timeout=3 * child.SILENCE_SECONDS)
        with stopping.handling(signals.append):
            while isinstance(command, Start):
                process.start(command)
                name = f"{command.invitation.name} rank {process.rank}"
                while not (following := _next_command(commands, name)):
                    if signals:
                        _report(command.invitation, child.Signalled(name, signals.pop()))
                command = following
    except (channel.ChannelError, TimeoutError):
        raise RankError("actor rank 0, the controller, died or stopped answering") from None
    finally:
        process.dismiss(failed=False)
        commands.close()
    if command.failed:
        time.sleep(child.LINGER_SECONDS)
        raise RankError("actor rank 0, the controller, has ended the run; its log says why")


def _next_command(commands: channel.Receiver[ProcessCommand], name: str) -> ProcessCommand | None:
    try:
        return commands.recv(timeout=0.25)
    except TimeoutError:
        return None
    finally:
        if is_orphan():  # It is the cause, even if the controller has noticed first and left.
            raise RankError(f"{name}: {ORPHANED}") from None
