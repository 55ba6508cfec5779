"""Run the measures, and print their medians as a Markdown table."""

from __future__ import annotations

import argparse
import compileall
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import beeos
from beeos_localcloud._testbed import Testbed

from .measures import CLIENTS, MEASURES


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of: {' '.join(MEASURES)} (default: all)")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    args = parser.parse_args()
    if not set(args.measures) <= set(MEASURES):
        parser.error(f"the measures are: {' '.join(MEASURES)}")
    compileall.compile_dir(beeos.__path__[0], quiet=1)  # as pip did for the peer
    print("| Measure | beeos | Peer, tuned | Peer, defaults | Floor | Tuned / beeos |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, Testbed(Path(folder), grants=True) as cloud:
        for name in args.measures or MEASURES:
            measure, clients = MEASURES[name]
            rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
            for _ in range(1 if name == "growth" else args.runs):  # it alone takes minutes
                for client in (each for each in clients if each in args.clients):
                    for label, figure in measure(cloud, client).items():
                        rows[label][client].append(figure)
            for label, runs in rows.items():
                print(_row(label, {k: statistics.median(v) for k, v in runs.items()}), flush=True)


def _row(label: str, medians: dict[str, float]) -> str:
    cells = [_shown(medians[name]) if name in medians else "" for name in CLIENTS]
    both = "tuned" in medians and medians.get("ours")
    ratio = f"{medians['tuned'] / medians['ours']:.2f}" if both else ""
    return f"| {' | '.join([label, *cells, ratio])} |"


def _shown(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


main()
