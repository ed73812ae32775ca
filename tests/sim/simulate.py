"""Runs the real rules of all parties on a fake clock and network. A seed fixes everything."""

import argparse
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from promises import Broken
from world import World


def outcome(seed, story=None):
    try:
        return World(seed, story).play()
    except Broken as error:
        return f"BROKEN: {error}"
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"BROKEN: {error!r} in {where.name}"


def story_of(seed):
    story = []
    ending = outcome(seed, story)
    return "\n".join([f"seed {seed}", *story, ending])


def survey(seeds):
    """How many ended in each way, and the first seed that did."""
    counts, first = Counter(), {}
    for seed in seeds:
        counts[ending := outcome(seed)] += 1
        first.setdefault(ending, seed)
        if ending.startswith("BROKEN"):  # at once, since a long survey takes an hour
            print(f"seed {seed}: {ending}", file=sys.stderr)
    return counts, first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first of consecutive seeds")
    parser.add_argument("--runs", type=int, default=1, help="with 1, its story is told")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.runs == 1:
        print(story_of(options.seed))
        return
    seeds, counts, first = range(options.seed, options.seed + options.runs), Counter(), {}
    with ProcessPoolExecutor(options.jobs) as pool:
        for some, their in pool.map(
            survey, (seeds[n : n + 1000] for n in range(0, len(seeds), 1000))
        ):
            counts, first = counts + some, their | first
    for ending, count in counts.most_common():
        print(f"{count:8}  {ending} (seed {first[ending]})")
    sys.exit(any(ending.startswith("BROKEN") for ending in counts))


if __name__ == "__main__":
    main()
