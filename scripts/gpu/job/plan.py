"""What the job and the check agree on. They talk through files in the job's working folder."""

import json
from pathlib import Path

RANKS = 2  # a sum of two is the same in either order, so weights can be compared bit for bit
STEPS = 30
SAVE_EVERY = 10
PAUSE_AFTER = 8  # steps of each attempt; the ranks then wait while the check looks at them
FAULT_STEP = 13
FAULTY_RANK = 1
COLLECTIVE_TIMEOUT = 10  # seconds, in the case that waits for it
CHECKPOINT = "checkpoint.pt"


def write_note(path, **facts):
    """The reader never sees half of a note."""
    draft = Path(f"{path}.new")
    draft.write_text(json.dumps(facts))
    draft.replace(path)


def read_note(path):
    """Empty if there is none."""
    return json.loads(path.read_text()) if path.exists() else {}
