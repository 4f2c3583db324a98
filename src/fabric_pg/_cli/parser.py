"""The commands and their options."""

import argparse
import math
import os
import re
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from fabric_pg._cli.versions import version_of

_DOCTOR = """\
Show this host's versions, backends, transports, interfaces and variables, and each problem with its cure.
Under torchrun or srun, also connect the ranks in pairs, and name those that cannot be reached or are slow.
The exit code is 1 if there is a problem."""
_EXAMPLES = """\
examples:
  fabric-pg doctor --main-address node01
  torchrun --nnodes 2 --nproc-per-node 8 --node-rank 0 --master-addr node01 -m fabric_pg doctor
  srun fabric-pg doctor --json"""
_BENCH = """\
Time each collective on this host, in turns with raw Gloo and, if mpi4py is installed, with MPI.
It starts its own ranks. A size is that of one tensor, also where a call takes one for each rank.
The collectives block, and repeat. ping_pong is a send and a recv, async and new_shape are an all_reduce
with async_op and with a shape not seen before, and mean is that of a Python float."""
_OPS = (
    "barrier broadcast all_reduce reduce all_gather gather scatter reduce_scatter all_to_all "
    "ping_pong async new_shape mean"
)
_TRANSPORTS = "auto, shm, tcp, tcp_tls, uv or ibverbs"
_RUN = """\
Run a command, with a TorchCollective added to every Fabric and Trainer in it that has none.
Signals go to the command, and its exit code is this one's. Options come before the command."""
_RUN_EXAMPLES = """\
examples:
  fabric-pg run python train.py
  fabric-pg run --timeout 600 --report-dir reports torchrun --nproc-per-node 8 train.py
  srun fabric-pg run python train.py"""
_TOP = """\
Show each rank of a running job: its host, step, state, share of waiting, and its collective or line.
It only reads, from the job's store, and follows the job through a recovery."""
_REPORT = "Explain a job that has failed: the cause, and each rank's step, last collectives and stack."


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "run":
        if options.program[:1] == ["--"]:
            del options.program[0]
        if not options.program:
            parser.error("run needs a command, as in: fabric-pg run python train.py")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fabric-pg", description="Tools for jobs that use fabric_pg.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of('fabric-pg')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands.add_parser)
    _add_top(commands.add_parser)
    _add_report(commands.add_parser)
    _add_doctor(commands.add_parser)
    _add_bench(commands.add_parser)
    return parser


def _add_run(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    run = add_command(
        "run",
        help="run a program with the plugin added",
        usage="%(prog)s [options] COMMAND...",
        description=_RUN,
        epilog=_RUN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # The collective has the defaults.
        argument_default=argparse.SUPPRESS,
    )
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")
    add = run.add_argument_group("as in TorchCollective").add_argument
    add("--timeout", type=_seconds, metavar="SECONDS", help="the deadline of the collective's own calls")
    add("--warn-after", type=_seconds_or_none, metavar="SECONDS", help="or none (default: 60)")
    add("--heartbeat-timeout", type=_seconds_or_none, metavar="SECONDS", help="or none (default: 60)")
    add("--teardown-timeout", type=_seconds, metavar="SECONDS", help="default: 10")
    add("--check", type=_check, metavar="{auto,true,false}", help="default: auto")
    add("--on-divergence", type=str.lower, choices=("warn", "raise", "ignore"), help="default: warn")
    add("--report-dir", type=lambda text: str(_path(text)), metavar="DIR", help="default: in the temporary folder")
    add("--backend", type=str.lower, choices=("nccl", "gloo"), help="default: the strategy's")
    add("--stop-signals", type=_signals, metavar="NAMES", help="such as SIGUSR1,SIGTERM")
    add("--max-restarts", type=_count, metavar="N", help="of a Trainer's fit, from its state in memory (default: 0)")
    add("--commit-every", type=_steps_or_auto, metavar="STEPS", help="or auto (default: auto)")
    add("--spares", type=_count, metavar="N", help="of the launched processes (default: 0)")


def _add_top(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    top = add_command("top", help="watch the ranks of a running job", description=_TOP)
    folder = "a `report_dir`, or a job's folder in it (default: your job on this host)"
    top.add_argument("report_dir", nargs="?", type=_path, metavar="REPORT_DIR", help=folder)
    top.add_argument("--once", action="store_true", help="print one table and exit")
    top.add_argument("--json", action="store_true", help="print a line of JSON in place of each table")
    top.add_argument("--stacks", action="store_true", help="also show where each rank's threads are")


def _add_report(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    report = add_command("report", help="explain a job that has failed", description=_REPORT)
    folder = "a `report_dir`, a job's folder in it, or a failure.json (default: your latest failure on this host)"
    report.add_argument("report_dir", nargs="?", type=_path, metavar="REPORT_DIR", help=folder)


def _add_doctor(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    doctor = add_command(
        "doctor",
        help="explain this host, or under a launcher the whole cluster",
        description=_DOCTOR,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    doctor.add_argument("--local", action="store_true", help="look at this host alone, whatever RANK says")
    doctor.add_argument("--main-address", metavar="HOST", help="the host of rank 0 (default: the launcher's)")
    doctor.add_argument("--main-port", type=int, metavar="PORT", help="its port (default: the launcher's)")
    doctor.add_argument(
        "--timeout", type=_seconds, default=60.0, metavar="SECONDS", help="how long to wait for all ranks (default: 60)"
    )
    gloo = doctor.add_argument_group("as in GlooCollective")
    gloo.add_argument("--transport", default="auto", help=_TRANSPORTS)
    where = gloo.add_mutually_exclusive_group()
    where.add_argument("--interface", help="a name, several, or a pattern such as ^docker,lo")
    where.add_argument("--hostname", help="a name or an address of this host")


def _add_bench(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    bench = add_command("bench", help="time the collectives beside Gloo and MPI", description=_BENCH)
    bench.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    bench.add_argument("--ranks", type=_at_least(2), default=2, metavar="N", help="default: 2")
    bench.add_argument(
        "--ops", nargs="+", choices=_OPS.split(), default=_OPS.split(), metavar="OP", help=f"default: {_OPS}"
    )
    sizes = "4 4K 64K 1M 16M 64M"
    bench.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[*map(parse_size, sizes.split())],
        metavar="BYTES",
        help=f"default: {sizes}",
    )
    bench.add_argument(
        "--rounds", type=_at_least(1), default=15, metavar="N", help="turns for each median (default: 15)"
    )
    bench.add_argument("--transport", default="auto", help=_TRANSPORTS)
    bench.add_argument("--no-mpi", action="store_true", help="leave out MPI even if mpi4py is installed")


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and int(text) >= lowest:
            return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number from {lowest} up, not {text!r}")

    return parse


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.upper())
    if match and (size := int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]) and size % 4 == 0:
        return size
    raise argparse.ArgumentTypeError(f"must be a multiple of 4 bytes, such as 4, 64K or 16M, not {text!r}")


def _path(text: str) -> Path:
    if not text.strip() or "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local path, not {text!r}")
    return Path(os.path.expanduser(text))


def _check(text: str) -> bool | str:
    if (value := {"auto": "auto", "true": True, "false": False}.get(text.lower())) is None:
        raise argparse.ArgumentTypeError(f"must be auto, true or false, not {text!r}")
    return cast(bool | str, value)


def _signals(text: str) -> list[str]:
    names = ["SIG" + name.strip().upper().removeprefix("SIG") for name in text.split(",")]
    if any(name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP") for name in names):
        raise argparse.ArgumentTypeError(f"must be signals that can be caught, such as SIGUSR1,SIGTERM, not {text!r}")
    return names


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _steps_or_auto(text: str) -> int | str:
    if text.strip().lower() == "auto":
        return "auto"
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor a number of steps")
    return int(text)


def _seconds_or_none(text: str) -> float | None:
    return None if text.lower() == "none" else _seconds(text)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
