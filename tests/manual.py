"""Running the commands that the manual shows, and comparing what they print."""

import re
import subprocess

from harness import AS_TYPED, ROOT

# What differs from one run to the next.
_VARYING = (
    (r"\d{8}-\d{6}-[0-9a-f]+", "ID"),
    (r"(?<= on )[\w.-]+(?=:)", "HOST"),
    (r'(?<=File ").*/', ""),
    (r"\d+\.\d+|\d+(?= s  )|(?<=batch job )\d+", "N"),
    (r" +", " "),
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def steps(page):
    """Each command, with the lines that are shown below it."""
    found = [block.splitlines() for block in blocks(page, "console")]
    return [(command.removeprefix("$ "), shown) for command, *shown in found]


def run(box, command, shown, env=AS_TYPED):
    job = box.call("sh", "-c", command, env=env, stderr=subprocess.STDOUT)
    assert_shows(job.out, shown)
    return job


def assert_shows(output, shown):
    """The lines come in that order. Others may come between them."""
    printed = map(_steady, output.splitlines())
    for line in shown:
        assert line == "..." or _steady(line) in printed, f"{line}\nis not in:\n{output}"


def _steady(line):
    for pattern, word in _VARYING:
        line = re.sub(pattern, word, line)
    return line.strip()
