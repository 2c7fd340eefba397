"""Run many schedules of the simulation, on every core."""

import argparse
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World, simulate


def attempt(seed):
    try:
        return simulate(seed) + Counter({f"schedules of up to {World(seed).most} nodes": 1})
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return Counter({"FAILED schedules": 1})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(attempt, range(options.first, options.first + options.count)), Counter())
    print("\n".join(f"{count:7} {outcome}" for outcome, count in sorted(total.items())))
    sys.exit("FAILED schedules" in total)
