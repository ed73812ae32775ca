"""What one case has found. Each check passes, fails, or is not run."""

from dataclasses import dataclass, field


class CannotGoOn(Exception):
    """The case has failed, and its remaining checks would mean nothing."""


@dataclass
class Result:
    name: str
    seconds: float = 0.0
    is_finished: bool = False
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # the reason, by check

    @property
    def is_good(self):
        return self.is_finished and not self.failures

    def check(self, holds, expected, found):
        if holds:
            self.passed += 1
        else:
            self.failures.append(f"expected {expected}; found {found}")

    def equal(self, what, found, expected):
        self.check(found == expected, f"{what} to be {expected!r}", repr(found))

    def skip(self, check, reason):
        self.not_run[check] = reason
