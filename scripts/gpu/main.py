"""The command line of scripts/gpu-check."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from gpu import table
from gpu.cases import CASES
from gpu.machine import Refusal
from gpu.runner import Runner

_TIME_LIMIT = 9 * 60
_DESCRIPTION = """Run real NCCL jobs under this checkout's rankguard, break them, and print a table.
It ends within 9 minutes. It exits 1 if a case fails, and 2 if it cannot run here."""


def main():
    started, options = time.monotonic(), _options()
    try:
        folder = _new_folder(options.out)
        code = _check(options, folder, started)
    except Refusal as refusal:
        print(f"gpu-check: {refusal}", file=sys.stderr)
        code = 2
    sys.stdout.flush()
    os._exit(code)  # an abandoned thread may be stuck in the driver, where exit handlers would wait


def _options():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=_DESCRIPTION)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(CASES)}")
    add("--cpu", action="store_true", help="rehearse on Gloo, which says nothing about GPUs")
    add("--out", type=Path, metavar="DIR", help="keep all logs, in a new folder within DIR")
    add("--case-timeout", type=float, default=120, metavar="SECONDS", help="120 by default")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(CASES)}")
    return options


def _new_folder(parent):
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="gpu-check-", dir=parent)).resolve()
    except OSError as error:
        raise Refusal(f"cannot make a folder for the logs: {error}") from None


def _check(options, folder, started):
    names = dict.fromkeys(options.cases or CASES)
    has_failed = False
    try:
        runner = Runner(names, folder, not options.cpu, options.case_timeout)
        machine, results = runner.run(started + _TIME_LIMIT)
        has_failed = not all(result.is_good for result in results)
        print(table.render(machine, results, folder, time.monotonic() - started))
    finally:
        if not (options.out or has_failed):
            shutil.rmtree(folder, ignore_errors=True)
    return int(has_failed)
