"""What these rules may ask about a process. The agent answers from /proc, the simulator by rote."""

from typing import Protocol

Key = tuple[int, int]  # unlike a pid, it never recurs


# fmt: off
class Process(Protocol):
    @property
    def pid(self) -> int: ...
    @property
    def parent(self) -> int: ...
    @property
    def key(self) -> Key: ...
    @property
    def state(self) -> str: ...  # as ps has it
    @property
    def exiting(self) -> bool: ...
    def is_shell(self) -> bool: ...
    def is_cleaner(self) -> bool: ...  # it cleans up for the others, and ends once they have
    def is_running(self) -> bool: ...  # one of its threads computes, or waits for a disk
    def survives_term(self) -> bool: ...
    def input_pipe(self) -> str: ...  # the name of the pipe that it reads as a filter would
    def has_unread_input(self) -> bool: ...
    def has_connection(self) -> bool: ...  # to a server, over TCP
    def outputs(self) -> set[str]: ...  # the names of all that it has open for writing
    def positions(self) -> set[tuple[str, int]]: ...  # in the files among those, but for its output
    def written(self) -> int: ...  # bytes
    def writes(self) -> int: ...  # calls
    def moved(self) -> int: ...  # bytes read or written
    def seconds(self) -> float: ...  # of processor time
    def nap(self) -> float | None: ...  # how long it has asked to sleep, if that is what it does
# fmt: on
