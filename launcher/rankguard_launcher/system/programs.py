"""Which programs a command will run, as far as can be told without running it."""

import os
from collections.abc import Iterator

_BOURNE_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")  # whose scripts we can read
# Each of these runs the program that follows its own options.
_WRAPPERS = (
    *("chrt", "env", "exec", "ionice", "nice", "nohup", "numactl", "prlimit", "stdbuf", "taskset"),
    *("time", "timeout"),
)


def find(name: str, folders: list[str] | None = None) -> str | None:
    for folder in [""] if "/" in name else folders or os.get_exec_path():
        if os.path.isfile(path := os.path.join(folder, name)) and os.access(path, os.X_OK):
            return path
    return None


def find_for_exec(name: str, folders: list[str]) -> str:
    """As execvp would. Where there is no such program, a path that fails for the right reason."""
    paths = [name] if "/" in name else [os.path.join(folder, name) for folder in folders]
    return find(name, folders) or next(filter(os.path.exists, paths), "")


def unwrapped(argv: list[str]) -> list[str]:
    """The command that stands behind the likes of `env A=1` and `timeout 1h`."""
    if os.path.basename(argv[0]) in _WRAPPERS:
        for at, word in enumerate(argv[1:], 1):
            is_setting = word[:1] in "-0123456789" or "=" in word
            is_value = argv[at - 1].startswith("-") and not find(word)
            if not is_setting and not is_value:
                return unwrapped(argv[at:])
    return argv


def behind(argv: list[str], surely: bool = False, depth: int = 3) -> Iterator[str]:
    """Their files, through wrappers and `depth` shell scripts. `surely` omits any in doubt."""
    argv = unwrapped(argv)
    path = find(argv[0])
    if not path:
        return
    if os.path.basename(path) in _BOURNE_SHELLS or _head(path, 2) == "#!":
        from rankguard_launcher.system import scripts

        script, arguments = _script_of(path, argv[1:])
        for command in scripts.commands(script, arguments, surely) if depth else ():
            yield from behind(command, surely, depth - 1)
    else:
        yield path


def is_native(argv: list[str]) -> bool:
    """Whether it is a compiled program, or a script that runs one other than the system's tools."""
    found = list(behind(argv))
    if any(os.path.basename(path).startswith(("python", "pypy")) for path in found):
        return False
    is_direct = found == [find(unwrapped(argv)[0])]
    return is_direct or any(not path.startswith(("/bin/", "/usr/bin/")) for path in found)


def interpreter_of(path: str) -> str:
    """What its #! line runs, if it has one."""
    line = _head(path).partition("\n")[0]
    return unwrapped(line[2:].split() or [""])[0] if line.startswith("#!") else ""


def _script_of(path: str, arguments: list[str]) -> tuple[str, list[str]]:
    """The shell's text, and its arguments from $0 on."""
    if os.path.basename(path) not in _BOURNE_SHELLS:
        is_shell = os.path.basename(interpreter_of(path)) in _BOURNE_SHELLS
        return _head(path) if is_shell else "", [path, *arguments]
    for at, word in enumerate(arguments):
        if not word.startswith("-"):
            is_text = any("c" in flag for flag in arguments[:at] if not flag.startswith("--"))
            return (word, arguments[at + 1 :]) if is_text else (_head(word), arguments[at:])
    return "", []


def _head(path: str, size: int = 1 << 14) -> str:
    if not os.path.isfile(path):  # reading a pipe would take the script away from the shell
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(size)).replace("\0", "")
    except OSError:
        return ""
