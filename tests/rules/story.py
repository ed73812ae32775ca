"""What the tests of the rules share."""

import math

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.attempt.attempt import Attempt

PROBE = p.Failed("probe-failed", 122, "ill")
TERM, INT, SECOND_INT = p.Signalled(15), p.Signalled(2), p.Signalled(2, again=True)


def member(rank, size, **more):
    return rank, p.Joined(rank, size, f"host{rank}", f"m{rank}", **more)


def joining(size=3, in_front=False, **settings):
    """A served job, unless the settings say otherwise."""
    return Attempt(Settings(**{"serve": True} | settings), size, "here", in_front, 0)


def starting(size=3, **settings):
    job = joining(size, **settings)
    job.step(0, [member(rank, size) for rank in range(size)])
    return job


def running(size=3, **settings):
    job = starting(size, **settings)
    job.step(0, from_all(p.Ready(), size))
    return job


def from_all(event, size=3):
    return [(rank, event) for rank in range(size)]


def to_all(*orders):
    return [(HUB, order) for order in orders]


def ended(code, role="rank", **more):
    return p.Ended(role, code, f"exited with {code}", **more)


def run_out(job, now=0.0):
    """Nothing more is heard. Returns when the job ended."""
    while not job.is_done:
        assert job.deadline < math.inf, f"it waits for ever in {job.stage}"
        now = max(now, job.deadline)
        job.step(now)
    return now


def kinds(job):
    return [cause.kind for cause in job.verdict().causes]


def causes(job):
    return [(c.kind, c.code, c.rank, c.message) for c in job.verdict().causes]


def stage(party):
    return type(party.stage).__name__
