"""Finding the secrets in a command line, so that what we write can do without them.

A secret is known by the name that it is given, by its place in a URL, or by its issuer's prefix.
To mask too much costs little, so a doubtful value is masked. See docs/record.md.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankguard_launcher.model import protocol as p

MASK = "***"
_Span = tuple[int, int]
_SCRIPTS = ("probe", "on_restart", "on_exit")  # the settings that hold a shell command
_COMMANDS = ("leader", "follower", "stop_helper")  # and those that hold a list of words
_TEXTS = ("message", "detail", "hint", "how", "traceback", "why", "text", "problem")  # of events
_SHORTEST = 3  # a shorter value would be found in any text

# Every secret's name holds one of these. Most commands have none, and then no pattern is compiled.
_SIGNS = (
    *("token", "key", "secret", "pass", "pw", "auth", "cred", "cookie", "pat", "sig"),
    *("bearer", "webhook"),
)
_ENDINGS = (
    *("token", "secret", "secrets", "password", "passwd", "passphrase", "apikey", "accesskey"),
    *("secretkey", "authkey", "credential", "credentials", "authorization", "cookie", "webhook"),
    "sshpass",
)
_LAST_WORDS = ("key", "pass", "pw", "pwd", "auth", "pat", "creds", "bearer", "signature")
# Before "token" or "key", these make it a part of a model or of data, as in --eos-token.
_HARMLESS_BEFORE = (
    *("no", "max", "min", "num", "per", "bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop"),
    *("start", "end", "special", "image", "sort", "cache", "text", "label", "input", "output"),
    *("metric", "primary", "group", "public", "forward", "backward", "single", "first", "last"),
)
# At the end of a name, these say where a secret is or how it is used, as in --password-file.
_HARMLESS_LAST = ("file", "path", "dir", "name", "env", "stdin", "id", "length", "len", "type")
_NO_VALUES = ("true", "false", "none", "null", "yes", "no", "on", "off", "0", "1")

_NAME = r"(?<![\w.-])[\w.-]+"
_EQUALS = r"""(?:\\?["']\]?)?(?:=(?!=)| *= *(?=\\?["'])| *: *)"""
_SPACE = r"""(?:["'],)?(?:\s|\\\n)+"""
_VALUE = (
    r"""\\"(.*?)\\"|"((?:\\.|[^"\\])*)"|'([^']*)'"""
    r"""|["']?(?:(?i:bearer|basic|token) +)?((?:\\[^"]|(?!,\w+=)[^\s;&|<>"'`\\])+)"""
)
_ARGUMENT = r"""(?:\0([^\0]+)|\s*["']?([^\s\0;&|"']+))"""
# Each pattern, behind a text without which it cannot match. Its last group is the secret.
_SHAPES = (
    ("://", r"""://[^\s\0/:"']*:([^\s\0/"']+)@"""),
    ("://", r"""://[^\s\0/:@"']*:(?![0-9]+/)([^\s\0@"']{1,200})@"""),  # a password with a slash
    ("://", r"""https?://([^\s\0/:@"']+)@"""),
    ("hook", r"""(?:hooks\.slack\.com/\w+|/api/webhooks|/webhookb2)/([^\s\0"']+)"""),
    ("bearer", r"(?i)\bbearer +([\w.~+/=-]+)"),
    ("curl", r"""\bcurl\b.{0,500}?[\s\0](?:-u|--user)[\s\0=]*["']?[^\s\0:"']*:([^\s\0"']+)"""),
    ("sshpass", r"\bsshpass[\s\0]-p" + _ARGUMENT),
    ("login", r"\blogin[\s\0](?:[^;&|\n]{0,200}?[\s\0])?-p" + _ARGUMENT),
    ("login", r"\bwandb[\s\0]+login(?:[\s\0]+--\w+)*[\s\0]+(\w[\w-]+)"),
    ("akia", r"(?<![\w-])(AKIA[A-Z0-9]{16})"),
    *(
        (prefix, rf"(?<![\w-])({prefix}[A-Za-z0-9]{{30,}})")
        for prefix in ("hf_", "ghp_", "gho_", "ghs_", "ghu_")
    ),
    *(
        (prefix, rf"(?<![\w-])({prefix}[\w-]{{20,}})")
        for prefix in ("sk-", "glpat-", "xoxb-", "xoxp-", "github_pat_")
    ),
)


class Secrets:
    """Those of one job's command and settings. A program may repeat them in its errors."""

    def __init__(self, command: Sequence[str], settings: Mapping[str, Any]) -> None:
        lines = [command, *(settings.get(name) or () for name in _COMMANDS)]
        lines += [_as_command(settings.get(name) or "") for name in _SCRIPTS]
        values = {"\0".join(line)[start:end] for line in lines for start, end in _spans(line)}
        longest_first = sorted((v for v in values if len(v) >= _SHORTEST), key=len, reverse=True)
        self._pattern = "|".join(map(re.escape, longest_first))

    def hide(self, text: str) -> str:
        if not self._pattern:
            return text
        return re.sub(f"(?<![A-Za-z0-9])(?:{self._pattern})(?![A-Za-z0-9])", MASK, text)

    def hide_in(self, event: p.Message) -> p.Message:
        if not self._pattern or isinstance(event, p.Waiting):  # whose `how` the rules compare
            return event
        texts = {name: text for name in _TEXTS if isinstance(text := vars(event).get(name), str)}
        return event.replace(**{name: self.hide(text) for name, text in texts.items()})


def command(words: Sequence[str]) -> list[str]:
    line, parts, done = "\0".join(words), [], 0
    for start, end in sorted(_spans(words)):
        if start >= done:
            parts += [line[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, line[done:]]).split("\0") if parts else list(words)


def script(text: str) -> str:
    return command(_as_command(text))[-1]


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    scripts = {name: script(given[name]) for name in _SCRIPTS if given.get(name)}
    commands = {name: command(given[name]) for name in _COMMANDS if given.get(name)}
    return {**given, **scripts, **commands}


def _as_command(text: str) -> list[str]:
    return ["sh", "-c", text]


def _spans(words: Sequence[str]) -> Iterator[_Span]:
    """Where the secrets are, in the words joined by NUL. None reaches past the end of its word."""
    line, at = "\0".join(words), 0
    lowered = line.lower()
    for shape in (shape for sign, shape in _SHAPES if sign in lowered):
        for found in re.finditer(shape, line):
            if found.lastindex and not _is_reference(found[found.lastindex]):
                yield found.span(found.lastindex)
    if not any(sign in lowered for sign in _SIGNS):
        return
    for before, word in zip(["", *words], words, strict=False):
        for start, end in (*_whole_value(before, word), *_named_values(word)):
            if word[start:end].lower() not in ("", *_NO_VALUES):
                yield at + start, at + end
        at += len(word) + 1


def _whole_value(before: str, word: str) -> Iterator[_Span]:
    """The shell has split the words already, so such a value may hold spaces and quotes."""
    name, equals, _ = word.partition("=")
    is_script = re.fullmatch(r"-[a-z]*c", before)  # which goes on after the value
    if _is_flag(before) and _is_secret(before) and not re.match(r"--|-[A-Za-z]$", word):
        yield 0, len(word)
    elif equals and not is_script and re.fullmatch(r"[\w.+-]+", name) and _is_secret(name):
        yield len(name) + 1, len(word)


def _named_values(text: str) -> Iterator[_Span]:
    """Within a script, a URL, a header, JSON or a list of variables."""
    for name in re.finditer(_NAME, text):
        before = text[name.start() - 1 : name.start()]
        is_in_query = before in ("?", "&") and name[0] in ("key", "sig")
        if not (is_in_query or _is_secret(name[0])):
            continue
        link = re.compile(_EQUALS).match(text, name.end())
        if not link and _is_flag(name[0]):
            link = re.compile(_SPACE + "(?!-)").match(text, name.end())
        if not link or (before == "/" and ":" in link[0]):  # a URL's user or host
            continue
        value = re.compile(_VALUE).match(text, link.end())
        if value and value.lastindex and not _is_reference(value[value.lastindex]):
            yield value.span(value.lastindex)


def _is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"-[\w.-]+", word))


def _is_reference(value: str) -> bool:
    """As $TOKEN or $(cat file), which a shell has yet to expand."""
    return bool(re.fullmatch(r"(?i:bearer )?\$(\{?[A-Z_][A-Z_0-9]*\}?|\(.*)", value))


def _is_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or name in ("key", "PWD") or words[-1] in _HARMLESS_LAST:
        return False
    if any(word.endswith(("secret", "password", "passwd", "apikey", "webhook")) for word in words):
        return True
    # A variable may have more after the telling word, as HF_TOKEN_WRITE has.
    is_variable = name.isupper() and not name.startswith("-")
    for at, word in enumerate(words):
        is_telling = word.endswith(_ENDINGS) or word in _LAST_WORDS
        may_count = at == len(words) - 1 or (is_variable and at > 0)
        if is_telling and may_count and not (at and words[at - 1] in _HARMLESS_BEFORE):
            return True
    return False
