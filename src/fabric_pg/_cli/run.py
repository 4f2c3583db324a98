"""`fabric-pg run`. It becomes the command, which so gets its signals and gives its exit code."""

import argparse
import json
import os
import signal
import sys

from fabric_pg._cli import site

_NOT_ARGUMENTS = ("command", "program")


def run(options: argparse.Namespace) -> int:
    arguments = {name: value for name, value in vars(options).items() if name not in _NOT_ARGUMENTS}
    if "report_dir" in arguments:
        # The command may change its directory.
        arguments["report_dir"] = os.path.abspath(os.path.expanduser(arguments["report_dir"]))
    folder, paths = os.path.dirname(site.__file__), os.environ.get("PYTHONPATH", "")
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, (folder, paths))), "FABRIC_PG_RUN": json.dumps(arguments)}
    # Python ignores these, and a command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    name = options.program[0]
    try:
        os.execvpe(name, options.program, os.environ | variables)
    except (OSError, ValueError) as error:
        advice = f". Write: fabric-pg run python {name}" if name.endswith(".py") else ""
        print(f"fabric-pg run: cannot run {name!r}: {getattr(error, 'strerror', error)}{advice}", file=sys.stderr)
        # As in a shell.
        return 127 if isinstance(error, FileNotFoundError) else 126
