"""The settings of a job with one command on each host: what is left out, and what cannot be."""

import os
import signal

from rankguard_launcher.commands.options import Reading
from rankguard_launcher.model import codes, text
from rankguard_launcher.model.settings import SHORT_PEER_TIMEOUT
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import keys, operators, slurm
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import guard
from rankguard_launcher.system.patience import Call

_LOOK_EVERY = 0.5


def settle(reading: Reading, place: Place, other_launcher: str) -> Place:
    """Completes the settings. Returns the place, unless the launcher's tasks are separate jobs."""
    settings = reading.settings
    flag = "--nproc-per-node" if settings.nproc_per_node else "--nnodes"
    if other_launcher:
        raise Refusal(f"{flag} has rankguard start the ranks, and so does {other_launcher}")
    if settings.serve:
        raise Refusal(f"a served job needs MPI, so use -n, srun or mpirun in place of {flag}")
    settings.nproc_per_node = settings.nproc_per_node or 1
    settings.nnodes = fewest, most = settings.nnodes or [place.size] * 2
    if (settings.node_rank or 0) >= most and not settings.spare:
        raise Refusal(f"--node-rank must be below {most}, the most hosts that --nnodes allows")
    if settings.spare and (most == 1 or not settings.rdzv_endpoint):
        raise Refusal("--spare needs --rdzv-endpoint, and a job with --nnodes 2 or more")
    if most == 1:
        settings.rdzv_endpoint = None
        return Place()
    if not settings.rdzv_endpoint and not (place.size > 1 and fewest <= place.size <= most):
        raise Refusal("several hosts need --rdzv-endpoint HOST:PORT, which names one of them")
    if settings.may_shorten_peer_timeout:  # a lost host can return, or be replaced
        settings.peer_timeout = SHORT_PEER_TIMEOUT
    if settings.spare:
        settings.node_rank = None
    elif settings.node_rank is None:
        settings.node_rank = operators.number(place, most, os.environ)
    return place


def key(reading: Reading, place: Place) -> keys.Key:
    """On a local disk, a state folder is taken for shared only if something speaks for that."""
    settings = reading.settings
    assert settings.rdzv_endpoint
    host = settings.rdzv_endpoint[0]
    is_one_machine = host in ("localhost", "::1") or host.startswith("127.")
    if is_one_machine and place.launcher == "slurm" and slurm.nodes_in_step() > 1:
        raise Refusal(
            f"the endpoint {host} is a loopback address, so the job's other nodes cannot reach it. "
            "Give the first node's name: scontrol show hostnames | head -1"
        )
    may_be_local = is_one_machine or "state_dir" in reading.sources or place.size > 1
    call = Call(lambda: keys.find(os.environ, settings.state_dir, may_be_local))
    waited = 0.0
    # The key's file may hang. There is no loop yet, and signals are blocked until there is one.
    while not call.has_returned(_LOOK_EVERY):
        for signum in signal.sigpending() & set(guard.ENDING):
            if signal.getsignal(signum) != signal.SIG_IGN:
                raise Refusal(
                    f"{text.signal_name(signum)} came before the key was read", 128 + signum
                )
        if (waited := waited + _LOOK_EVERY) >= settings.startup_timeout:
            problem = f"the key's file system has not answered in {text.duration(waited)}"
            raise Refusal(f"{problem}. {keys.HOW}", codes.TIMED_OUT)
    return call.result(0)
