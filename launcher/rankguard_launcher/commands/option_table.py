"""Every setting, with its words for --help. scripts/settings-page puts them in the manual too."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rankguard_launcher.commands import values as v
from rankguard_launcher.model.settings import (
    LONG_GRACE,
    OFF,
    SHORT_GRACE,
    SHORT_PEER_TIMEOUT,
    Settings,
)

NEVER_OFF = object()


class Option(NamedTuple):
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    off: Any
    help: str
    alias: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "RANKGUARD_" + self.name.upper()

    @property
    def default(self) -> str:
        """In words. Empty where the setting does nothing unless it is given."""
        value = _VARYING_DEFAULTS.get(self.name) or getattr(Settings, self.name)
        if not value or value == OFF:
            return ""
        if self.metavar == "TIME" and not isinstance(value, str):
            return f"{value}s" if value % 60 or value == 60 else f"{value // 60}m"
        return "on" if value is True else str(value)


_VARYING_DEFAULTS = {
    "term_grace": f"{LONG_GRACE}s; {SHORT_GRACE}s with --serve",
    "peer_timeout": f"2m; {SHORT_PEER_TIMEOUT}s if there is a spare",
    "state_dir": "~/.local/state/rankguard",
}


def _switch(name: str, help: str) -> Option:
    return Option(name, "", v.switch, False, help)


def _timeout(name: str, help: str) -> Option:
    return Option(name, "TIME", v.duration, math.inf, help)


def _path(name: str, metavar: str, help: str) -> Option:
    return Option(name, metavar, v.path, None, help)


# fmt: off
BY_TASK = {
  "Most jobs": [
    _switch("each", "Give every rank torchrun's variables, such as RANK."),
    _switch("serve", "Run the command once, and let it send work to the ranks."),
    Option("stall_timeout", "TIME", v.duration_or_auto, math.inf,
           "End the job if it makes no progress for this long. With auto, rankguard learns "
           "how long is normal."),
    Option("max_restarts", "N", v.integer(0), 0, "Start a failed job again, up to N times."),
    _path("log_dir", "DIR", "Also keep each rank's output in files in DIR."),
    _path("config", "FILE", "Read settings from this TOML file."),
  ],
  "One command on each host": [
    Option("nnodes", "N|MIN:MAX", v.nodes, None,
           "The number of hosts that run this command. With a range, hosts may come and go."),
    Option("nproc_per_node", "N|gpu", v.ranks, None,
           "The number of ranks on each host. Write gpu for one rank on each GPU, or cpu for one "
           "on each CPU. With auto, it is gpu if the host has a GPU, and otherwise cpu."),
    Option("rdzv_endpoint", "HOST:PORT", v.endpoint, None,
           "The host at which the hosts meet. The port is 29400 unless you give one."),
    Option("node_rank", "N", v.integer(0), None,
           "This host's number. Without it, hosts are numbered as they join."),
    Option("rdzv_id", "NAME", str, None,
           "A name for the job. Give one if the hosts run different commands."),
    _switch("spare", "Run no ranks on this host until it can replace a lost host."),
    Option("last_call", "TIME", v.delay, 0,
           "With MIN:MAX, how long to wait for another host before the ranks start."),
  ],
  "Placement": [
    Option("bind", "core|numa", v.choice(core="core", numa="numa"), None,
           "Keep each rank on its own cores, or on the NUMA node of its GPU."),
    Option("interface", "NAME", str, None,
           "The network interface on which rankguard and Gloo reach other hosts."),
    Option("stdin_rank", "N", v.integer(0), None, "Give standard input to this rank alone."),
  ],
  "Hangs and health": [
    Option("stall_action", "abort|warn", v.choice(abort="abort", warn="warn"), "warn",
           "With warn, the stall timeout prints a warning and the job goes on."),
    _timeout("stall_start_timeout",
             "The stall timeout until the job first makes progress. Set it if loading is slow."),
    _path("stall_file", "PATH", "Count each change to this file as progress."),
    Option("progress_pattern", "REGEX", v.pattern, None,
           "Count only the lines of output that match as progress."),
    _switch("trace_mpi", "Record whom each rank waits for in MPI, to explain a deadlock."),
    _timeout("straggler_timeout",
             "End the job if ranks still run this long after the first has finished."),
    Option("watch_hardware", "on|off", v.switch, False,
           "Watch GPUs and InfiniBand ports, and say whether a failure was theirs."),
    Option("probe", "CMD", str, None,
           "Run this shell command on each host as a health check. Failed checks end the job."),
    _timeout("probe_interval", "How often the probe runs. A probe that takes longer has failed."),
    Option("probe_retries", "N", v.integer(1), 1, "Fail the job after N failed probes in a row."),
    _timeout("probe_start_period",
             "Until a probe has passed, ignore failed ones for up to this long."),
  ],
  "Restarts": [
    _switch("warm", "Restart faster, from a second process that has already done its imports."),
    _path("checkpoint_dir", "DIR", "Before a restart, move incomplete checkpoints in DIR aside."),
    _timeout("restart_window", "Let --max-restarts count only the restarts in this recent time."),
    Option("restart_delay", "TIME", v.delay, 0,
           "Wait this long before a restart. The wait doubles each time, up to 10 minutes."),
    Option("no_restart_on", "CODES", v.number_ranges("2,64-78"), None,
           "Do not restart after these exit codes, such as 2,64-78."),
    Option("max_failed_starts", "N", v.integer(1), 0,
           "Give up after N attempts in a row that made no progress or, with --checkpoint-dir, "
           "saved no checkpoint."),
    Option("min_nodes", "N", v.integer(1), 0,
           "If a host fails and there is no spare, go on with fewer hosts, but at least N."),
    Option("on_restart", "CMD", str, None, "Run this shell command before each restart."),
  ],
  "Stopping early": [
    Option("exit_after", "TIME", v.duration_with_unit, math.inf,
           "Ask the job to save and stop after it has run this long. Give a unit, as in 4h."),
    Option("exit_margin", "TIME", v.duration_with_unit, math.inf,
           "Ask the job to save and stop this long before the scheduler's time limit."),
    Option("exit_every_steps", "N", v.integer(1), 0,
           "Ask the job to save and stop when its step is a multiple of N."),
    Option("notice_signal", "SIG", v.signal_number, None,
           "When the job is asked to stop, also send this signal to programs that handle it."),
    Option("early_exit_code", "N", v.integer(0, 255), 0,
           "Exit with N, and not 0, if the job stopped early because it was asked to."),
    Option("ok_after_notice", "CODES", v.failure_codes, None,
           "Once the job has been asked to stop, treat these exit codes as a clean stop."),
    Option("requeue", "N", v.integer(0), 0,
           "Put the job back in Slurm's queue, up to N times, after an early stop, a "
           "pre-emption, the time limit or a failed node."),
  ],
  "Output, records and trackers": [
    _switch("label", "Put the rank's number before each line of output."),
    Option("show_ranks", "RANKS", v.number_ranges("0,4-7"), None,
           "Show only the output of these ranks, such as 0,4-7."),
    _path("report", "FILE", "Also write the job's JSON record to this file."),
    _path("state_dir", "DIR", "Keep the records of jobs in this folder."),
    _switch("mlflow", "Make an MLflow run for the job, and set its status when the job ends."),
    _switch("wandb", "Set the status of the job's Weights & Biases runs when the job ends."),
    _path("metrics", "FILE", "Keep the job's state in this file, for Prometheus."),
    Option("on_exit", "CMD", str, None, "Run this shell command when the job has ended."),
  ],
  "Deadlines": [
    Option("stop_timeout", "TIME", v.duration, NEVER_OFF,
           "The time for the whole job to shut down, once it has failed or its command has exited.",
           "TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT"),
    Option("shutdown_grace", "TIME", v.duration, NEVER_OFF,
           "How long a served job's calls may still run after its script has exited. Also how "
           "long MPI ranks may wait for one that has exited without MPI_Finalize.",
           "TLLM_MGMN_SHUTDOWN_GRACE_SECONDS"),
    Option("term_grace", "TIME", v.duration, NEVER_OFF,
           "The time between rankguard's SIGTERM and its SIGKILL.",
           "TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS"),
    _timeout("checkpoint_timeout", "The time that a save may take, after a signal or a failure."),
    _timeout("startup_timeout", "The time for every rank to start and connect."),
    _timeout("peer_timeout", "Count a host as lost when it has not answered for this long."),
    Option("hook_timeout", "TIME", v.duration, NEVER_OFF,
           "Kill the command of --on-restart or --on-exit after this long."),
  ],
  "Servers": [
    _switch("hold", "Start ranks with no command, and keep them for notebooks to connect to."),
    Option("leader", "CMD", v.command, None,
           "In a served job, run this server of your own on rank 0."),
    Option("follower", "CMD", v.command, None, "Run this server on the other ranks."),
    Option("stop_helper", "CMD", v.command, None,
           "Run this command when a served job's script has exited, to stop those servers."),
    Option("server", "trtllm", v.choice(trtllm="trtllm"), None,
           "Run TensorRT-LLM's servers, in place of trtllm-llmapi-launch."),
  ],
}
# fmt: on
OPTIONS = [option for some in BY_TASK.values() for option in some]
