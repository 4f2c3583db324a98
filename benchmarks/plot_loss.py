"""Draw the README's plot of the loss of examples/survive.py. It needs matplotlib.

python benchmarks/plot_loss.py docs/survive.svg
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLE = Path(__file__).parents[1] / "examples/survive.py"
KILLS = [40, 90, 140]


def losses(*arguments):
    """By step. One that was done twice counts as it was the second time."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, EXAMPLE, "--folder", folder, *map(str, arguments)]
        subprocess.run(command, check=True, timeout=600, stdout=subprocess.DEVNULL)
        (log,) = Path(folder).glob("*/*/metrics.csv")
        return {int(row["step"]): float(row["loss"]) for row in csv.DictReader(log.read_text().splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    picture = parser.parse_args().picture
    calm, struck = losses("--spares", 0, "--kills"), losses("--spares", len(KILLS), "--kills", *KILLS)
    gap = max(abs(calm[step] - struck[step]) for step in calm)
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    axes.semilogy(*zip(*calm.items(), strict=True), color="#9ecae1", linewidth=5, label="undisturbed")
    axes.semilogy(
        *zip(*struck.items(), strict=True), color="#08306b", linewidth=1, label="with three kills, and spares"
    )
    for rank, step in enumerate(KILLS, start=1):
        axes.axvline(step, color="#d55e00", linewidth=1, linestyle=":")
        axes.text(step, 0.03, f" rank {rank} is killed", color="#d55e00", transform=axes.get_xaxis_transform())
    axes.set(title=f"examples/survive.py on 4 ranks. The largest difference is {gap:g}", xlabel="step", ylabel="loss")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if round(value, 1) in (0.2, 0.5, 2, 4) else "")
    axes.set_ylim(bottom=0.08)
    axes.legend(framealpha=1, edgecolor="none")
    figure.savefig(picture)


if __name__ == "__main__":
    main()
