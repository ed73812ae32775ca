"""The few lines with which a job that did not finish ends."""

from rankguard_launcher.model import hardware, text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause

_MAX_DETAIL = 60
_MAX_LATER = 3


def headline(cause: Cause) -> str:
    if cause.rank is None:
        where = f"{cause.host}: " if cause.host else ""
    else:
        where = f"rank {cause.rank}" + (f" on {cause.host}: " if cause.host else ": ")
    return text.printable(f"{cause.kind}: {where}{cause.message}")


def summary(verdict: v.Verdict, record: str | None = None) -> str:
    lines = []
    if verdict.causes:
        first, *later = verdict.causes
        lines += [f"job {verdict.status} with exit code {verdict.code}", headline(first)]
        shown = next((cause for cause in verdict.causes if cause.detail), first)
        lines += _abridged(shown.detail) if shown is first else []
        for cause in later[:_MAX_LATER]:
            lines += [
                f"then {headline(cause)}",
                *(_abridged(cause.detail) if cause is shown else []),
            ]
        if more := len(later[_MAX_LATER:]) + verdict.omitted:
            lines.append(f"and {more} later causes")
        named = {cause.rank for cause in verdict.causes[: 1 + _MAX_LATER]}
        others = [(fate, [r for r in ranks if r not in named]) for fate, ranks in verdict.fates]
        if verdict.status == "FAILED":
            facts = [f"{text.ranks(ranks)} {fate}" for fate, ranks in others if ranks]
            if facts := facts + [hardware.NO_FAULT] * verdict.gpus_are_well:
                lines.append("; ".join(facts))
            if hint := first.hint or _hint(first):
                lines.append(hint)
    if verdict.in_doubt and verdict.causes:
        lines.append(
            f"kept these files, which may be another job's: {', '.join(verdict.in_doubt[:4])}"
        )
    if verdict.ended:
        lines.append(
            f"ended these processes, which the job had left running: {text.some(verdict.ended)}"
        )
    if verdict.left:
        lines.append(f"still running, even after SIGKILL: {', '.join(verdict.left[:4])}")
    if record and verdict.status == "FAILED":
        lines.append(f"record: {record}")
    return "\n".join(lines)


def _abridged(detail: str) -> list[str]:
    lines = [line[:1000] for line in detail.rstrip().splitlines()]
    if len(lines) > _MAX_DETAIL:
        lines[10 : 11 - _MAX_DETAIL] = [f"[{len(lines) - _MAX_DETAIL + 1} lines are in the record]"]
    if not any("most recent call last" in line for line in lines):
        # Plain output counts towards the fifteen lines.
        printed = [line for line in lines if line.startswith(text.FROM_STDOUT)]
        errors = [line for line in lines if line not in printed][-5 if printed else -6 :]
        lines = printed[-max(6 - len(errors), 3) :] + errors
    return [f"  {line}" for line in lines]


def _hint(cause: Cause) -> str:
    if "out of memory" in cause.message and cause.code == 137:
        return "Ask for more memory (--mem), or use less."
    if cause.code == 137:
        return "rankguard did not kill it. Check dmesg for the kernel's out-of-memory killer."
    if cause.code in (134, 135, 139):
        return "It crashed in native code. A core file (ulimit -c unlimited) shows where."
    return ""
