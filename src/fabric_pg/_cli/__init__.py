"""The command line. This file imports no torch, so that `--help` answers at once."""

import argparse
import importlib.metadata
import math
import os
import sys
from collections.abc import Sequence

_DOCTOR = """\
Show this host's versions, backends, transports, interfaces and variables, and each problem with its cure.
Under torchrun or srun, also connect the ranks in pairs, and name those that cannot be reached or are slow.
The exit code is 1 if there is a problem."""
_EXAMPLES = """\
examples:
  fabric-pg doctor --main-address node01
  torchrun --nnodes 2 --nproc-per-node 8 --node-rank 0 --master-addr node01 -m fabric_pg doctor
  srun fabric-pg doctor --json"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from fabric_pg._cli import doctor

    return doctor.run(options)


def answer_early() -> None:
    """If the package is being imported to run the command line, exit now for `--help` or for bad usage."""
    if not sys.argv:
        return
    # While Python looks for the module of `-m`, that stands in for the program's name.
    is_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] in ("fabric_pg", "-mfabric_pg")
    if is_module or os.path.basename(sys.argv[0]).removesuffix(".exe") == "fabric-pg":
        _parser().parse_args()


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fabric-pg", description="Tools for jobs that use fabric_pg.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of('fabric-pg')}")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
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
    gloo.add_argument("--transport", default="auto", help="auto, tcp, tcp_tls, uv or ibverbs")
    where = gloo.add_mutually_exclusive_group()
    where.add_argument("--interface", help="a name, several, or a pattern such as ^docker,lo")
    where.add_argument("--hostname", help="a name or an address of this host")
    return parser


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
