"""Starts Python programs by forking a process that has imported torch and Lightning, which saves 5 s for each.

A program is a real process with its own exit hooks and exit code. The ranks that it starts through `subprocess` or
`multiprocessing` are forked too, and are its own children. Linux only. Usage: python fork_server.py LISTENER_FD
"""

import contextlib
import ctypes
import fcntl
import gc
import inspect
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import types

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def request(server, arguments, cwd, environment, descriptors, new_session):
    """Returns the pid. `descriptors` maps the program's file descriptors to ours."""
    message = json.dumps([list(map(str, arguments)), str(cwd), dict(environment), list(descriptors), new_session])
    socket.send_fds(server, [message.encode()], list(descriptors.values()))
    return int(server.recv(32))


def _receive(client):
    message, descriptors, _, _ = socket.recv_fds(client, 1 << 17, 64)
    return message and (*json.loads(message), descriptors)


def _serve_tests(listener):
    """Returns only in a program. Its parent sends the pid, and later the exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            break
        client.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with client:
        order = _receive(client)
        if (pid := os.fork()) == 0:
            return order
        with contextlib.suppress(OSError):
            client.send(b"%d" % pid)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)


def _serve_program(program):
    """Returns only in a rank. That is forked twice, so that the program adopts it."""
    while order := _receive(program):
        reader, writer = os.pipe()
        if (parent := os.fork()) == 0:
            if (pid := os.fork()) == 0:
                for descriptor in (reader, writer, program.detach()):
                    os.close(descriptor)
                return order
            os.write(writer, b"%d" % pid)
            os._exit(0)
        os.waitpid(parent, 0)
        program.send(os.read(reader, 32))
        for descriptor in (reader, writer, *order[-1]):
            os.close(descriptor)
    os._exit(0)


def _fork_ranks_from(server):
    execute, spawn, pid = subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds, os.getpid()

    def execute_child(popen, *arguments):
        given = inspect.signature(execute).bind(popen, *arguments).arguments
        if os.getpid() != pid or given["args"][0] != sys.executable or "-c" in given["args"]:
            return execute(popen, *arguments)
        streams = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if stream == -1 else stream for number, stream in streams}
        place = given["cwd"] or os.getcwd(), given["env"] or os.environ
        popen.pid = request(server, given["args"][1:], *place, descriptors, given["start_new_session"])
        popen._child_created = True
        return None

    def spawn_child(path, arguments, descriptors):
        if os.getpid() != pid or "--multiprocessing-fork" not in arguments:
            return spawn(path, arguments, descriptors)
        own = {number: number for number in (0, 1, 2, *descriptors)}
        return request(server, arguments[arguments.index("-c") :], os.getcwd(), os.environ, own, False)

    subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds = execute_child, spawn_child


def _take_place(cwd, environment, numbers, new_session, descriptors):
    if new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    # Out of the way first, since one may have the number that another is to get.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for number, descriptor in zip(numbers, moved, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run(arguments):
    # What torch and Lightning do as they are imported.
    torch.seed()
    numpy.random.seed()
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True, write_through=True)
        arguments = arguments[1:]
    folder = os.getcwd() if arguments[0] in ("-m", "-c") else os.path.dirname(os.path.abspath(arguments[0]))
    sys.path[:1] = [folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.modules["fork_server"], main = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"] = main
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(arguments[0])
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def _main(listener):
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.freeze()
    arguments, *place = _serve_tests(listener)
    _take_place(*place)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    program, server = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        server.close()
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        arguments, *place = _serve_program(program)
        _take_place(*place)
    else:
        program.close()
        _fork_ranks_from(server)
    _run(arguments)


if __name__ == "__main__":
    import numpy
    import torch
    import torch._dynamo
    import torch.distributed.run
    from lightning.fabric.utilities import rank_zero

    _main(socket.socket(fileno=int(sys.argv[1])))
