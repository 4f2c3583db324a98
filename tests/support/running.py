"""Runs whole Python programs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile

import fork_server
import psutil
from harness import free_port

from fabric_pg._process.clock import Deadline

_SERVER_VARIABLE = "FABRIC_PG_FORK_SERVER"


@contextlib.contextmanager
def running_fork_server():
    """For this process and the test workers that it starts."""
    with tempfile.TemporaryDirectory() as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address := os.path.join(folder, "socket"))
            listener.listen(64)
            command = [sys.executable, fork_server.__file__, str(listener.fileno())]
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=_environment({}), **streams)
        os.environ[_SERVER_VARIABLE] = address
        try:
            yield
        finally:
            server.kill()
            server.wait()


def python(*arguments, cwd, timeout=200, **environment):
    """Run a program to its end, with torch and Lightning imported. Returns its exit code and output."""
    if _SERVER_VARIABLE not in os.environ:
        return fresh_python(*arguments, cwd=cwd, timeout=timeout, **environment)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server, tempfile.TemporaryFile("w+") as output:
        server.settimeout(timeout)
        server.connect(os.environ[_SERVER_VARIABLE])
        descriptors = dict.fromkeys((1, 2), output.fileno())
        pid = fork_server.request(server, arguments, cwd, _environment(environment), descriptors, new_session=True)
        return _finish(pid, lambda: int(server.recv(32)), output)


def fresh_python(*arguments, cwd, timeout=200, prepare=None, **environment):
    """The same in a new interpreter. `prepare` runs in the child, before it."""
    with tempfile.TemporaryFile("w+") as output:
        command, streams = [sys.executable, *map(str, arguments)], {"stdout": output, "stderr": output}
        with subprocess.Popen(
            command, cwd=cwd, env=_environment(environment), start_new_session=True, preexec_fn=prepare, **streams
        ) as process:
            return _finish(process.pid, lambda: process.wait(timeout), output)


def _environment(changes):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port()), **changes}
    return {name: value for name, value in variables.items() if value is not None}


def _finish(pid, wait, output):
    """Whatever the program has started ends with it."""
    try:
        code = wait()
        assert Deadline(20).poll_until(lambda: not _is_any_running_in(pid)), "a rank is left"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    output.seek(0)
    return code, output.read()


def _is_any_running_in(group):
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
