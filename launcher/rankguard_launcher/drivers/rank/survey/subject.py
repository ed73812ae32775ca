"""The parts of a supervisor that a survey asks."""

from typing import Any

from rankguard_launcher.drivers.rank.activity import Activity
from rankguard_launcher.drivers.rank.child import Child
from rankguard_launcher.drivers.rank.collectives import Collectives
from rankguard_launcher.drivers.rank.progress import Progress
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model.data import Data
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

Facts = dict[str, Any]
Families = dict[str, list[Process]]  # by the name of the fact that is to hold their stack


class Subject(Data):
    runtime: Runtime
    place: Place
    children: dict[str, Child]
    world: World
    activity: Activity
    progress: Progress
    collectives: Collectives
    flight_folder: str | None

    def families(self) -> Families:
        children, family = self.children, self.runtime.children.family
        roles = {"stack": "rank", "task_stack": "task"}
        return {n: family(children[r].pid) if r in children else [] for n, r in roles.items()}

    def state(self) -> Facts:
        rank = self.children.get("rank")
        return self.activity.facts() | {
            "running": bool(rank and not rank.gone),
            "stopped": any(process.state == "T" for process in self.families()["stack"]),
        }
