"""The record of a made-up job that runs for a week, to try `report --html` at sizes past ours.

python tests/made_up_week.py writes docs/report.png.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from browser import Browser
from rankguard_launcher.sinks.timeline import timestamp

START, WEEK = 1_800_000_000, 7 * 86400
FELL = "fell off the bus (Xid 79)"
STACK = """main thread (most recent call last):
  File "/home/me/train.py", line 84 in main
  File "/home/me/{}", line {} in {}"""


def write(folder, ranks, attempts):
    """Returns the record's path. The last attempt ends in a hang of rank 77."""
    rng, hosts = random.Random(3), [f"gpu{n:04}" for n in range(ranks // 8)]
    ends = sorted(START + WEEK * (n + rng.uniform(0.3, 1)) / attempts for n in range(attempts))
    record = {"format": 1, "id": "20270115-080000-3f9a1c2d0", "status": "FAILED", "exit_code": 123}
    record |= {"started_at": timestamp(START), "finished_at": timestamp(ends[-1]), "phases": []}
    record |= {"command": ["python", "train.py", "--config", "large.yaml"], "ranks": ranks}
    record |= {"slurm_job": "481516", "attempts": [], "hardware": [], "excluded": []}
    for number, (began, ended) in enumerate(zip([START, *ends], ends, strict=False), 1):
        way = "hang" if number == attempts else rng.choice(["hang", "bug", "bug", "gpu", "lost"])
        rank = 77 if number == attempts else rng.randrange(100, ranks)
        cause = _cause(way, rank, host := hosts[rank // 8])
        if way == "gpu":
            event = {"host": host, "device": f"GPU {rank % 8}", "what": FELL, "kind": "fault"}
            record["hardware"].append(event | {"attempt": number, "at": timestamp(ended)})
        if way in ("gpu", "lost"):
            record["excluded"].append(host)
            hosts[rank // 8] = f"spare{number}"
        length = ended - began
        last = ended - min(600 if way == "hang" else 40, length / 4)
        times = {"started_at": began + 45 * (number > 1), "finished_at": ended}
        times |= {"first_progress_at": began + min(400, length / 4), "last_progress_at": last}
        times["saved_at"] = last - min(rng.uniform(0, 3600), length / 4)
        attempt = {name: timestamp(at) for name, at in times.items()}
        record["attempts"].append(attempt | {"exit_code": CODES[way], "cause": cause})
    record |= {"cause": cause, "attempt": attempts, "waits_in_attempt": attempts}
    record["no_restart"] = f"the restarts have run out (--max-restarts allows {attempts - 1})"
    record["placement"] = {host: f"{8 * n}-{8 * n + 7}" for n, host in enumerate(hosts)}
    reason = "GPU 2 is throttled because it is too hot"
    record["slow_ranks"] = [{"rank": 42, "host": hosts[5], "ratio": 1.4, "reason": reason}]
    record["seconds"] = {"train": WEEK * 0.89, "save": WEEK * 0.05, "startup": WEEK * 0.03}
    record["waits"] = [
        {"ranks": "72-76,78-79", "in": "all_reduce #91204 of group 9", "for": "77"},
        {"ranks": f"0-71,80-{ranks - 1}", "in": "all_gather #45601 of group 0", "for": "72-79"},
    ]
    record["stacks"] = str(stacks := Path(folder, "week.stacks.txt"))
    places = {77: ("data.py", 39, "fetch_labels")}
    texts = (STACK.format(*places.get(r, ("train.py", 61, "step"))) for r in range(ranks))
    lines = (f"== rank {rank} ==\n{stack}\n\n" for rank, stack in enumerate(texts))
    stacks.write_text(f"# {timestamp(ends[-1])}, at a stall\n{''.join(lines)}")
    (path := Path(folder, "week.json")).write_text(json.dumps(record))
    return path


CODES = {"hang": 123, "bug": 1, "gpu": 134, "lost": 122}


def _cause(way, rank, host):
    stall = "no progress for 10 min, judging by collectives"
    fault = f"GPU {rank % 8} on {host} {FELL}. This is a hardware fault."
    kind, message = {
        "hang": ("stall", f"{stall}; rank {rank} did not arrive at all_reduce #91204 of group 9"),
        "bug": ("task-failed", "raised FloatingPointError: the loss is NaN"),
        "gpu": ("task-failed", f"killed by SIGABRT. {fault}"),
        "lost": ("node-lost", "no answer from its host for 20 s"),
    }[way]
    return {"kind": kind, "message": message, "rank": rank, "host": host}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        page, rankguard = Path(folder, "week.html"), Path(sys.executable).with_name("rankguard")
        subprocess.run([rankguard, "report", write(folder, 1024, 12), "--html", page], check=True)
        browser = Browser(Path(folder, "profile"))
        browser.open(page)
        browser.screenshot(Path(__file__).parent.parent / "docs/report.png", height=1385)
        browser.close()
