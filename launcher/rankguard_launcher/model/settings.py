"""The settings of a job, as plain data. options.py reads them from flags and variables."""

import math
from typing import Any

OFF = math.inf
SHORT_GRACE, LONG_GRACE = 5, 30  # from TERM to KILL: in a served job, and as torchrun has it
HOOK_VARIABLE = "RANKGUARD_HOOK"  # tells a rankguard that a hook or a probe has started it
_LONGEST_PING = 5
SHORT_PEER_TIMEOUT = 20  # the default where a restart can do without the silent host


class Settings:
    """Times are in seconds, and one that is off is infinite."""

    config: str | None = None
    serve: bool = False  # the command is the task; otherwise it runs on every rank
    each: bool = False  # those ranks get torchrun's variables
    hold: bool = False
    owner: int | None = None  # the descriptor of a socket to the process that called start()
    stdin_rank: int | None = None
    nnodes: list[int] | None = None  # the fewest and the most
    nproc_per_node: int | None = None
    hosts_may_differ: bool = False  # in that
    node_rank: int | None = None
    rdzv_endpoint: tuple[str, int] | None = None
    rdzv_id: str | None = None
    last_call: float = 30
    spare: bool = False
    bind: str | None = None
    torchrun: dict[str, Any] | None = None  # what rankguard-torchrun's ranks get beside ours
    stop_timeout: float = 120
    shutdown_grace: float = 60
    term_grace: float = SHORT_GRACE
    checkpoint_timeout: float = 600
    startup_timeout: float = 300
    peer_timeout: float = 120
    may_shorten_peer_timeout: bool = False  # the user has not set it
    interface: str | None = None
    stall_timeout: float = OFF
    trace_mpi: bool = False
    learns_stall: bool = False  # --stall-timeout auto
    stall_action: str = "abort"
    stall_start_timeout: float | None = None
    stall_file: str | None = None
    progress_pattern: str | None = None
    straggler_timeout: float = OFF
    watch_hardware: bool = True
    probe: str | None = None
    probe_interval: float = 30
    probe_retries: int = 3
    probe_start_period: float = OFF
    exit_after: float = OFF
    exit_margin: float = OFF
    exit_every_steps: int = 0
    notice_signal: int | None = None
    early_exit_code: int = 0
    ok_after_notice: list[list[int]] | None = None  # the first and last of each range
    max_restarts: int = 0
    restart_window: float = OFF
    restart_delay: float = 0
    no_restart_on: list[list[int]] | None = None  # the first and last of each range
    max_failed_starts: int = 0
    min_nodes: int = 0
    checkpoint_dir: str | None = None
    warm: bool = False
    requeue: int = 0
    on_restart: str | None = None
    on_exit: str | None = None
    hook_timeout: float = 30
    mlflow: bool = False
    wandb: bool = False
    metrics: str | None = None
    report: str | None = None
    state_dir: str | None = None
    log_dir: str | None = None
    label: bool = False
    show_ranks: list[list[int]] | None = None  # the first and last of each range
    leader: list[str] | None = None
    follower: list[str] | None = None
    stop_helper: list[str] | None = None
    server: str | None = None

    def __init__(self, **chosen: Any) -> None:
        vars(self).update(chosen)

    @property
    def command_role(self) -> str:
        return "task" if self.serve else "rank"

    @property
    def is_passive(self) -> bool:
        """The job is its launcher's own, and gets nothing from us that it has not asked for."""
        return not (self.serve or self.each)

    @property
    def has_stall_timeout(self) -> bool:
        return self.learns_stall or min(self.stall_timeout, self.stall_start_timeout or OFF) < OFF

    @property
    def sees_batches(self) -> bool:
        """Only the built-in servers say when they work."""
        return self.serve and not (self.leader or self.server)

    @property
    def reads_output(self) -> bool:
        """Whether all of it must pass through the supervisors."""
        is_asked = self.log_dir or self.label or self.show_ranks or self.progress_pattern
        return bool(is_asked or (self.torchrun and self.torchrun["reads_output"]))

    @property
    def may_restart(self) -> bool:
        return bool(self.max_restarts) or len(set(self.nnodes or ())) > 1

    @property
    def hub_may_move(self) -> bool:
        """If the hub's host is lost, another can take over."""
        return self.may_restart and max(self.nnodes or [1]) > 1

    def changed(self, **changes: Any) -> "Settings":
        return Settings(**vars(self) | changes)

    def shows(self, rank: int) -> bool:
        return not self.show_ranks or any(a <= rank <= b for a, b in self.show_ranks)

    @property
    def ping_interval(self) -> float:
        return min(self.peer_timeout / 8, _LONGEST_PING) if self.peer_timeout < OFF else OFF

    @property
    def cut_off_grace(self) -> float:
        """From TERM to KILL on a host that is cut off, which a restart must wait for."""
        return min(self.term_grace, SHORT_GRACE) if self.may_restart else self.term_grace

    @property
    def cut_off_time(self) -> float:
        """From when one host has given up on the others, until all have ended their own ranks."""
        return 4 * min(self.ping_interval, _LONGEST_PING) + self.cut_off_grace + 1
