"""For `rankguard.connect(job=...)`, whose package cannot import ours: prints a world's ticket."""

import json
import os
import sys

from rankguard_launcher.commands import jobs, options
from rankguard_launcher.model import protocol
from rankguard_launcher.model.text import Refusal


def main() -> None:
    job, *is_renewed = sys.argv[1:]
    try:
        folder = options.state_dir({}, os.environ)
        record = jobs.find(folder, job, live=True)
        answer = jobs.ask(folder, record, protocol.Locate(bool(is_renewed)))
    except Refusal as refusal:
        sys.exit(str(refusal))
    if not isinstance(answer, dict):
        sys.exit(f"job {job}: {answer or 'it was not started with --hold'}")
    print(json.dumps(answer))
