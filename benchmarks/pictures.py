"""Draw the manual's pictures of `fabric-pg top` and of a timeline, from a run of the example. It needs matplotlib.

python benchmarks/pictures.py docs
"""

import argparse
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
from rich.console import Console

from fabric_pg._cli.top import render

EXAMPLE = Path(__file__).parents[1] / "examples/slow_and_drifting.py"
COLOURS = {"step": "#dddddd", "waiting": "#e69f00", "loading": "#0072b2"}
LABELS = {"step": "computing", "waiting": "waiting in a collective", "loading": "loading data"}
SECONDS = 0.5


def draw_top(view, path):
    console = Console(record=True, width=150, file=io.StringIO(), force_terminal=True)
    console.print(render(view, with_stacks=False))
    # Without the fonts that it would fetch.
    path.write_text(re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="fabric-pg top"), flags=re.S))


def draw_timeline(trace, path):
    events = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    start = max(event["ts"] for event in events) - 2e6 * SECONDS
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 2.4), layout="constrained")
    for kind, colour in COLOURS.items():
        for rank in sorted({event["pid"] for event in events}):
            own = (event for event in events if (event["cat"], event["pid"]) == (kind, rank))
            bars = [((event["ts"] - start) / 1e3, event["dur"] / 1e3) for event in own]
            bars = [(left, width) for left, width in bars if -width < left < 1e3 * SECONDS]
            axes.broken_barh(bars, (rank - 0.4, 0.8), color=colour, lw=0, label=None if rank else LABELS[kind])
    axes.set(xlim=(0, 1e3 * SECONDS), xlabel="ms", yticks=range(4), yticklabels=[f"rank {rank}" for rank in range(4)])
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as temporary:
        variables = os.environ | {"TMPDIR": temporary}
        with subprocess.Popen([sys.executable, EXAMPLE, "--steps=1000"], env=variables) as job:
            try:
                time.sleep(35)
                command = [sys.executable, "-m", "fabric_pg", "top", "--once", "--json"]
                view = json.loads(subprocess.check_output(command, env=variables))
            finally:
                job.send_signal(signal.SIGINT)
        draw_top(view, folder / "top.svg")
        draw_timeline(json.loads(Path(view["folder"], "timeline.json").read_text()), folder / "timeline.svg")


if __name__ == "__main__":
    main()
