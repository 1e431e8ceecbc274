"""Draws the result of `compare.py --json`. It needs matplotlib.

python benchmarks/chart.py rows.json docs/steps.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "inductor": "#b8bec7",
    "inductor-frozen": "#6b7480",
    "inductor-graphs": "#6b7480",
    "firesteel": "#e0581e",
}

if __name__ == "__main__":
    steps = {
        (row["workload"], row["contender"]): row["step"] for row in json.loads(Path(sys.argv[1]).read_text())
    }
    workloads = list(dict.fromkeys(workload for workload, _ in steps))
    contenders = [name for name in COLOURS if (workloads[0], name) in steps]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for number, name in enumerate(contenders):
        places = [k + (number - (len(contenders) - 1) / 2) * 0.27 for k in range(len(workloads))]
        gains = [steps[workload, "inductor"] / steps[workload, name] for workload in workloads]
        axes.bar(places, gains, 0.25, label=name, color=COLOURS[name])
    axes.set_xticks(range(len(workloads)), workloads, rotation=30, ha="right")
    axes.set_ylabel("Speed, where Inductor's default is 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(contenders), frameon=False, loc="outside upper center")
    figure.savefig(sys.argv[2], metadata={"Date": None} if sys.argv[2].endswith(".svg") else None)
