"""A rough reading of a shell script: its plain commands, with nothing run."""

import os
import re
from collections.abc import Iterator

_TOKEN = r"""#.*|\\\n|<<|&&|\|\||\d*[<>]+&?|[;&|()\n]|(?:'[^']*'|"[^"]*"|[^\s;&|()<>'"])+"""
_OWN_FOLDER = r"""\$\(dirname "?\$\{?0\}?"?\)"""
_SEPARATORS = (";", "&", "&&", "|", "||", "(", ")", "\n")
_NESTING = dict.fromkeys(("if", "case", "for", "while", "until", "{"), 1)
_NESTING |= dict.fromkeys(("fi", "esac", "done", "}"), -1)
_KEYWORDS = (*_NESTING, "then", "elif", "else", "do", "!")
_SELDOM_FAIL = ("cd", "export", "source", ".", "module", "mkdir", "echo", "sleep", "ulimit")


def commands(script: str, arguments: list[str], surely: bool) -> Iterator[list[str]]:
    """`arguments` begins with $0. With `surely`, only those that a script must run to exit 0."""
    variables = {**os.environ, **{str(n): word for n, word in enumerate(arguments)}}
    variables["_home"] = os.path.dirname(variables.get("0", "")) or "."
    folder, depth, skippable = "", 0, False
    for tokens, separator in _statements(re.sub(_OWN_FOLDER, "${_home}", script)):
        while tokens and tokens[0] in _KEYWORDS:
            depth += _NESTING.get(tokens.pop(0), 0)
        while tokens and re.match(r"\w+=", tokens[0]):
            name, _, value = tokens.pop(0).partition("=")
            variables[name] = _expanded(value, variables)
        words: list[str] = []
        for token in tokens:
            words += arguments[1:] if token in ('"$@"', "$@") else [_expanded(token, variables)]
        if words[:1] == ["cd"]:
            folder = os.path.join(folder, words[-1])
        elif words and not (surely and (depth or skippable)):
            yield [os.path.join(folder, w) if w.startswith(("./", "../")) else w for w in words]
        if surely and _may_be_the_last(words):
            return
        if words or separator != "\n":
            is_test = separator == "&&" and (skippable or not words or words[0] not in _SELDOM_FAIL)
            skippable = is_test or separator == "||" or (skippable and separator in "|()")


def _statements(script: str) -> Iterator[tuple[list[str], str]]:
    tokens: list[str] = []
    for token in (*re.findall(_TOKEN, script), "\n"):
        if token in _SEPARATORS:
            yield tokens, token
            tokens = []
        elif not token.startswith(("#", "\\\n")):
            tokens.append(token)


def _may_be_the_last(words: list[str]) -> bool:
    """What follows a here-document may be mere text."""
    if words[:1] == ["exit"]:
        return not re.fullmatch(r"[1-9]\d*", words[-1])
    is_exec = words[:1] == ["exec"] and words[1:] and not re.match(r"\d*[<>]", words[1])
    return bool(is_exec) or "<<" in words


def _expanded(word: str, variables: dict[str, str]) -> str:
    word = re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name[1], name[0]), word)
    return re.sub("""'[^']*'|"[^"]*\"""", lambda quoted: quoted[0][1:-1], word)
