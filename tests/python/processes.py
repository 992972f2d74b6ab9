"""Starting jobs of several processes, and looking at them through /proc."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import treadle

PATIENCE = 120
PACKAGE_PATH = str(Path(treadle.__file__).parents[1])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def status(pid, field):
    return re.search(rf"{field}:\s+(\S+)", Path(f"/proc/{pid}/status").read_text())[1]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text()


def is_running(pid):
    with suppress(OSError):
        return status(pid, "State") != "Z"
    return False


def children(pid):
    def is_child(other):
        with suppress(OSError):
            return status(other, "PPid") == str(pid) and is_running(other)

    return sorted(int(path.name) for path in Path("/proc").glob("[0-9]*") if is_child(path.name))


def descendants(pid):
    return [other for child in children(pid) for other in (child, *descendants(child))]


def open_files(pid):
    names = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.add(str(descriptor.readlink()))
    return names


def listening_hosts(pid):
    """The addresses at which the process accepts TCP connections."""
    owned, hosts = open_files(pid), set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path(f"/proc/{pid}/net/{table}")
        for line in path.read_text().splitlines()[1:] if path.exists() else []:
            fields = line.split()
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in owned:
                words = re.findall(".{8}", fields[1].partition(":")[0])
                packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words)
                hosts.add(socket.inet_ntop(family, packed))
    return hosts


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(ranks):
    """Python's arguments that start it on this host."""
    options = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}"
    return "-m", "torch.distributed.run", *options.split()


@contextmanager
def job(*command, **variables):
    """A command in a process group of its own, as a shell runs it. It ends with the block."""
    path = os.pathsep.join([PACKAGE_PATH, str(Path(__file__).parent)])
    variables = {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for child in children(process.pid) if process.poll() is None else []:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)  # torchrun's leave its group.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def two_hosts():
    """The start of a command that runs Python under torchrun on two hosts; see the script."""
    private = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("two hosts need unshare, nsenter and ip")
    cable = [*private, "ip", "link", "add", "cable0", "type", "veth", "peer", "name", "cable1"]
    if (probe := subprocess.run(cable, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"network namespaces are not permitted here: {probe.stderr.strip()}")
    return [*private, "bash", Path(__file__).with_name("two_hosts.sh")]
