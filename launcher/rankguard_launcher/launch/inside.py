"""A rankguard that a launcher started on each rank, or that runs alone.

Each becomes its rank's thin parent. The agent that rank 0 joins becomes the hub.
"""

import os
import sys
from functools import partial
from typing import NoReturn

from rankguard_launcher import __version__
from rankguard_launcher.launch import here
from rankguard_launcher.model.protocol import VERSION
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites import keys, pmi
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import guard


def run(
    place: Place, settings: Settings, command: list[str], key: keys.Key | None, warnings: list[str]
) -> NoReturn:
    name = pmi.launch_name(place, os.environ) if place.size > 1 else os.urandom(16).hex()
    details = {"place": tuple(place), "own": {"command": command, "settings": vars(settings)}}
    more = {"closed": guard.settle_streams(), "has_used_pmi": pmi.has_asked, "warnings": warnings}
    # Ranks that would not meet in the same place, or speak the same protocol, share no agent.
    launch = ascii((name, settings.state_dir, settings.rdzv_endpoint, __version__, VERSION))
    agent = partial(_agent, name, key)
    here.become_parent(launch.encode(), agent, os.environ, details | more, sys.argv)


def _agent(name: str, key: keys.Key | None, listener: int) -> NoReturn:
    from rankguard_launcher.launch.inside_agent import InsideAgent

    InsideAgent(listener, name, key).run()
