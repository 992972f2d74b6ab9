import os
import signal
from dataclasses import dataclass

import pytest
from callers import caller  # noqa: F401
from treadle.cli import main

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The same under nohup.
os.environ["TREADLE_SECRET"] = "Only for the tests' own ranks."

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Most tests hold the CPU to exact results, and `train.device: auto` would take a GPU.
if not os.environ.get("TREADLE_GPU_TESTS"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@dataclass
class Result:
    status: int
    out: str
    err: str


class Cli:
    """Runs the command line in this process, since importing torch takes seconds."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *args):
        self._capsys.readouterr()
        status = main([str(arg) for arg in args])
        return Result(status, *self._capsys.readouterr())

    def ok(self, *args):
        result = self.run(*args)
        assert result.status == 0, result.err
        return result

    def refused(self, *args):
        """The one message of a command that must end as a user's mistake."""
        result = self.run(*args)
        assert (result.status, result.out) == (2, ""), result.err
        assert result.err.count("error:") == 1
        assert "Traceback" not in result.err
        return result.err.split("error:")[1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The command line, working in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)
