"""The table that the check prints. A rehearsal's never has the word "passed"."""

_REHEARSAL = "REHEARSAL on the CPU with Gloo. This is not a GPU result."


def render(machine, results, folder, seconds):
    good = "passed" if machine.on_gpu else "rehearsed"
    lines = ["GPU check with NCCL" if machine.on_gpu else _REHEARSAL, ""]
    lines += [f"{name:<14}{version}" for name, version in machine.versions.items()]
    lines += ["", _row("Case", "Result", "Seconds", "Checks ok", "Failed", "Not run")]
    for result in results:
        counts = result.passed, len(result.failures), len(result.not_run)
        word = good if result.is_good else "FAILED"
        lines.append(_row(result.name, word, f"{result.seconds:.0f}", *counts))
    lines += _not_run(results)
    for result in results:
        if not result.is_good:
            lines += ["", f"{result.name} FAILED:", *(f"  {why}" for why in result.failures)]
            if (folder / result.name).exists():
                lines.append(f"  logs: {folder / result.name}")
    failed = sum(not result.is_good for result in results)
    total = f"{len(results) - failed} {good}, {failed} failed, in {seconds:.0f} s."
    return "\n".join([*lines, "", total if machine.on_gpu else f"{total} {_REHEARSAL}"])


def _row(name, word, *numbers):
    return f"{name:<14}{word:<10}" + "".join(f"{number:>11}" for number in numbers)


def _not_run(results):
    by_reason = {}
    for result in results:
        for check, reason in result.not_run.items():
            by_reason.setdefault(reason, {}).setdefault(check, []).append(result.name)
    lines = []
    for reason, checks in by_reason.items():
        lines += ["", f"Not run, because {reason}:"]
        for check, names in checks.items():
            where = "every case" if len(names) == len(results) else ", ".join(names)
            lines.append(f"  {check} ({where})")
    return lines
