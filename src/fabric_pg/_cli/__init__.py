"""The command line. This file imports no torch, so that `--help` answers at once."""

import argparse
import json
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence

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
It starts its own ranks. A size is that of one tensor, also where a call takes one for each rank."""
_OPS = "barrier broadcast all_reduce reduce all_gather gather scatter reduce_scatter all_to_all"
_TRANSPORTS = "auto, shm, tcp, tcp_tls, uv or ibverbs"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from fabric_pg._cli import bench, doctor

    return bench.run(options) if options.command == "bench" else doctor.run(options)


def answer_early() -> None:
    """If the package is being imported to run the command line, exit now for `--help` or for bad usage."""
    if _is_running():
        _parser().parse_args()


def answer_unusable(what: str, cure: str) -> None:
    """If the package was being imported to run the command line, and cannot be, exit with that as the one problem."""
    if not _is_running():
        return
    options = _parser().parse_args()
    if options.command != "doctor":
        sys.exit(f"fabric-pg {options.command}: {what}\n{cure}")
    if options.json:
        print(json.dumps({"ok": False, "problems": [{"what": what, "cure": cure, "ranks": []}], "notes": []}, indent=2))
    else:
        print("Problems", textwrap.indent(f"1. {what}\n   Cure: {cure}", "  "), sep="\n")
    sys.exit(1)


def _is_running() -> bool:
    if not sys.argv:
        return False
    # While Python looks for the module of `-m`, that stands in for the program's name.
    is_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] in ("fabric_pg", "-mfabric_pg")
    return is_module or os.path.basename(sys.argv[0]).removesuffix(".exe") == "fabric-pg"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fabric-pg", description="Tools for jobs that use fabric_pg.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of('fabric-pg')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_doctor(commands.add_parser)
    _add_bench(commands.add_parser)
    return parser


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
        type=_size,
        default=[*map(_size, sizes.split())],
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


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.upper())
    if match and (size := int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]) and size % 4 == 0:
        return size
    raise argparse.ArgumentTypeError(f"must be a multiple of 4 bytes, such as 4, 64K or 16M, not {text!r}")


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
