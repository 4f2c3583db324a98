"""Draw the README's plot. It needs matplotlib.

fabric-pg bench --ops all_reduce --json | python benchmarks/plot.py docs/all_reduce.svg
"""

import argparse
import json
import sys

import matplotlib.pyplot as plt

LINES = {
    "gloo": ("Gloo", "#d55e00", "s-"),
    "mpi": ("Open MPI", "#009e73", "^-"),
    "fabric_pg": ("fabric_pg", "#0072b2", "o-"),
    "local_add": ("one local add_", "#777777", ":"),
}


def name_size(nbytes):
    power = min((nbytes.bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**power:g} {['B', 'KB', 'MB', 'GB'][power]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    picture, found = parser.parse_args().picture, json.load(sys.stdin)
    rows = [row for row in found["rows"] if row["op"] == "all_reduce"]
    sizes = [row["bytes"] for row in rows]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for name, (label, colour, style) in LINES.items():
        if name in rows[0]["microseconds"]:
            axes.loglog(sizes, [row["microseconds"][name] for row in rows], style, color=colour, label=label)
    axes.minorticks_off()
    axes.set_xticks(sizes, map(name_size, sizes))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(title=f"all_reduce of float32 on {found['ranks']} ranks of one host", ylabel="µs a call, lower is better")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    main()
