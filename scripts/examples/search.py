"""Four ranks each index a share of some files once, and then answer queries from memory.

rankguard -n 4 --serve python search.py [FOLDER] [--word WORD]... [--fault raise|kill]
"""

import argparse
import os
import re
import signal
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

import rankguard


def count_words(paths):
    counts = Counter()
    for path in paths:
        counts.update(re.findall(r"\w+", path.read_text("utf-8", errors="replace")))
    return counts


def load(paths):
    share = paths[rankguard.rank() :: rankguard.size()]
    rankguard.state["counts"] = count_words(share)
    return len(share)


def query(word, fault=None):
    from mpi4py import MPI

    if fault and rankguard.rank() == 2:
        print(f"rank 2 fails at {time.time():.3f}", flush=True)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError(f"the index has no shard for {word!r}")
    return MPI.COMM_WORLD.allreduce(rankguard.state["counts"][word])


def list_files(folder):
    if folder:
        return sorted(path for path in folder.rglob("*") if path.is_file())
    library = Path(sysconfig.get_path("stdlib"))
    paths = {*library.glob("*.py"), *library.glob("*/*.py")}
    return sorted(path for path in paths if path.parent.name not in ("test", "site-packages"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--word", action="append")
    parser.add_argument("--fault", choices=["raise", "kill"])
    options = parser.parse_args()
    words = options.word or ["self", "import", "signal", "the"]
    if not (paths := list_files(options.folder)):
        sys.exit(f"there are no files in {options.folder}")

    with rankguard.connect() as world:
        print(f"{len(paths)} files; the ranks loaded {world.run(load, paths)}", flush=True)
        answers = {word: world.run(query, word, options.fault) for word in words}
    expected = count_words(paths)
    for word, totals in answers.items():
        print(f"{word!r}: {totals[0]} by the ranks, {expected[word]} by one process")
        if set(totals) != {expected[word]}:
            sys.exit("the answers differ")


if __name__ == "__main__":
    main()
