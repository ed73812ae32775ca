"""Settings in a TOML file, whose keys are the flags' names."""

import re
import shlex
import sys
from collections.abc import Mapping

from rankguard_launcher.model import masking
from rankguard_launcher.model.text import Refusal

SITE = "/etc/rankguard.toml"
_LONGEST = 1 << 20


def read(path: str, metavars: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each setting's place in the file, and its value as a flag would have it."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            source = file.read(_LONGEST + 1)
        if len(source) > _LONGEST:
            raise ValueError("it is longer than 1 MiB")
        table = tomllib.loads(source)
    except tomllib.TOMLDecodeError as error:
        found, lines = re.search(r"at line (\d+)", str(error)), source.rstrip().split("\n")
        line = min(int(found[1]), len(lines)) if found else len(lines)
        problem = f"{path}, line {line}: {masking.script(lines[line - 1]).strip()[:80]}: {error}"
        raise Refusal(f'{problem}. A setting reads like stall-timeout = "5m".') from None
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    offers = {}
    for key, value in table.items():
        where = f"{path}, line {_line_of(key, source)}"
        if key not in metavars:
            import difflib

            (nearest,) = difflib.get_close_matches(key.lower(), metavars, 1, 0)
            hint = "write keys with no [table]" if isinstance(value, dict) else f"try {nearest}"
            raise Refusal(f"{where}: {key} is not a setting; {hint}")
        offers[key.replace("-", "_")] = where, _spell(value, metavars[key], f"{where}: {key}")
    return offers


def _line_of(key: str, source: str) -> int:
    found = re.search(rf"""(?m)^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", source)
    return source.count("\n", 0, found.start() if found else 0) + 1


def _spell(value: object, metavar: str, where: str) -> str:
    if value is True and metavar:
        raise Refusal(f"{where} takes {metavar}, not true")
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list) and metavar in ("CMD", "CODES", "RANKS"):
        words = [_spell(word, metavar, where) for word in value]
        return shlex.join(words) if metavar == "CMD" else ",".join(words)
    if isinstance(value, list | dict) or "\0" in str(value):
        raise Refusal(f"{where} takes {metavar or 'true or false'}, as one plain value")
    return str(value)
