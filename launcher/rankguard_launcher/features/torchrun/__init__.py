"""What a rank of rankguard-torchrun's gets beside ours: its arguments, variables and log files."""

import contextlib
import os
import socket
from string import Template

from rankguard_launcher.drivers.agent.output import Route
from rankguard_launcher.drivers.agent.plugin import Command, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model.protocol import Start

_OF_AMD = "HIP_VISIBLE_DEVICES"
_NAMES = {1: "stdout", 2: "stderr"}


class Torchrun(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        self._given, self._local_rank = rank.settings.torchrun or {}, 0  # see commands/torchrun.py

    def prepare(self, command: Command) -> None:
        program, *words = command.argv
        filled = (Template(word).safe_substitute(local_rank=self._local_rank) for word in words)
        command.argv, folder = [program, *filled], self._folder(self.rank.job["attempt"])
        routes = {fd: self._route(fd, folder) for fd in _NAMES}
        self.rank.streams = self.rank.streams._replace(routes=routes)

    def variables(self, attempt: int, start: Start) -> dict[str, str]:
        self._local_rank = start.local_rank
        given, folder = self._given, self._folder(attempt)
        if folder:
            os.makedirs(given["folder"], 0o700 if given["is_temporary"] else 0o777, exist_ok=True)
            os.makedirs(folder, exist_ok=True)
        values = dict.fromkeys(("TORCHELASTIC_RUN_ID", "_RANKGUARD_RUN_ID"), given["run_id"])
        values["ROLE_NAME"] = given["role"]
        values["TORCHELASTIC_ERROR_FILE"] = folder and os.path.join(folder, "error.json")
        if given["is_virtual"]:
            names = ["CUDA_VISIBLE_DEVICES"]
            names += [_OF_AMD] * bool(self.rank.parent.environ.get(_OF_AMD))
            values |= {"LOCAL_RANK": "0"} | dict.fromkeys(names, self._gpu(names[-1]))
        return values

    async def finish(self) -> None:
        """With no --log-dir, only folders that hold something stay."""
        if self._given["is_temporary"] and (root := self._given["folder"]):
            for folder in map(
                self._folder, range(1, self.rank.job["attempt"] + 2)
            ):  # and a standby's
                for path in (folder, os.path.dirname(folder), root):
                    with contextlib.suppress(OSError):
                        os.rmdir(path)

    def _folder(self, attempt: int) -> str:
        root = self._given["folder"]
        return os.path.join(root, f"attempt_{attempt - 1}", str(self._local_rank)) if root else ""

    def _route(self, fd: int, folder: str) -> Route:
        given, local_rank = self._given, self._local_rank
        is_teed, is_redirected = (
            bool(folder) and bool(given[flag].get(str(local_rank), given[flag].get("", 0)) & fd)
            for flag in ("tee", "redirects")
        )
        is_shown = (is_teed or not is_redirected) and local_rank in (given["shown"] or [local_rank])
        file = os.path.join(folder, f"{_NAMES[fd]}.log") if is_teed or is_redirected else ""
        if not (is_teed and is_shown):
            return Route(is_shown, file)
        environ = self.rank.parent.environ
        form = given["prefix"] or environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        facts = {"role_name": given["role"], "rank": self.rank.place.rank, "local_rank": local_rank}
        facts["hostname"] = socket.gethostname()
        label = Template(form or "[${role_name}${local_rank}]:").safe_substitute(facts)
        excerpts = os.path.join(os.path.dirname(folder), f"filtered_{_NAMES[fd]}.log")
        return Route(is_shown, file, label, excerpts, given["words"][fd - 1])

    def _gpu(self, variable: str) -> str:
        if (listed := self.rank.parent.environ.get(variable)) is None:
            return str(self._local_rank)
        if self._local_rank > listed.count(","):
            raise OSError(f"--virtual-local-rank: {variable}={listed} has too few GPUs")
        return listed.split(",")[self._local_rank].strip()
