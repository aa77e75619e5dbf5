"""Times every contender's allreduce, in turns, and prints Markdown tables of the medians.

Each turn is a fresh job, because Horovod's polling thread would slow whatever ran beside it.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from contenders import CONTENDERS
from tabulate import tabulate

DEADLINE_SECONDS = 600

Medians = dict[str, dict[str, float]]


def run_job(contender: str, ranks: int) -> Medians:
    launcher = [sys.executable, "-m", "rankwise", "run", "-n", str(ranks)]
    script = Path(__file__).resolve().with_name("measure.py")
    job = subprocess.run(
        [*launcher, sys.executable, "-m", "mpi4py", str(script), contender],
        env={
            **os.environ,
            **dict(CONTENDERS[contender].environment),
            "MPIEXEC_TIMEOUT": str(DEADLINE_SECONDS),
        },
        cwd=script.parent,
        capture_output=True,
        text=True,
    )
    if job.returncode:
        raise SystemExit(f"{contender} failed:\n{job.stdout}{job.stderr}")
    medians: Medians = json.loads(job.stdout.splitlines()[-1])
    return medians


def table(rounds: list[dict[str, Medians]], mode: str) -> str:
    cases = list(rounds[0]["rankwise"][mode])
    rows = [
        [CONTENDERS[name].title]
        + [f"{median(each[name][mode][case] for each in rounds) * 1e6:,.0f}" for case in cases]
        for name in rounds[0]
    ]
    if horovods := [name for name in rounds[0] if name.startswith("horovod")]:
        ratios = [
            sorted(
                min(each[name][mode][case] for name in horovods) / each["rankwise"][mode][case]
                for each in rounds
            )
            for case in cases
        ]
        rows.append(["**Times faster than Horovod**", *(f"**{median(r):.1f}**" for r in ratios)])
        rows.append(["Range over the rounds", *(f"{r[0]:.1f} to {r[-1]:.1f}" for r in ratios)])
    alignment = ["left"] + ["right"] * len(cases)
    return tabulate(
        rows, [f"{mode}, µs", *cases], "pipe", colalign=alignment, disable_numparse=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS), default=list(CONTENDERS))
    arguments = parser.parse_args()

    names = list(dict.fromkeys(["rankwise", *arguments.peers]))
    rounds = []
    for number in range(arguments.rounds):
        print(f"Round {number + 1} of {arguments.rounds}", file=sys.stderr)
        # Alternating the order cancels a machine that drifts.
        results = {name: run_job(name, arguments.ranks) for name in names[:: (-1) ** number]}
        rounds.append({name: results[name] for name in names})
    print(table(rounds, "eager"), table(rounds, "tf.function"), sep="\n\n")


main()
