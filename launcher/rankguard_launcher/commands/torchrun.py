"""`rankguard-torchrun`: torchrun's command line, as settings of ours. See docs/torchrun.md.

It is parsed by argparse, as torchrun's is, so the same abbreviations work.
"""

import argparse
import os
import re
import sys
import tempfile
import uuid
from typing import Any, NoReturn

from rankguard_launcher.commands import cli, options, start
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import placement

_BINDINGS = {
    "node": "numa",
    "socket": "socket",
    "exclusive": "core",
    "core-complex": "core-complex",
}
# Each flag's default, which is False for a switch, and what it does here.
FLAGS: dict[str, tuple[Any, str]] = {
    "nnodes": ("1:1", "the number of hosts, or MIN:MAX"),
    "nproc-per-node": ("1", "the number of ranks on each host, or auto, cpu or gpu"),
    "rdzv-backend": ("static", "static, where hosts have numbers, or c10d"),
    "rdzv-endpoint": ("", "HOST:PORT, where the hosts meet"),
    "rdzv-id": ("none", "the job's name"),
    "rdzv-conf": ("", "KEY=VALUE,... such as join_timeout=600"),
    "standalone": (False, "run on this host alone"),
    "max-restarts": ("", "start a failed job again, up to this many times [0]"),
    "monitor-interval": ("0.1", "no effect: exits are seen at once"),
    "start-method": ("spawn", "no effect: each rank is a new process"),
    "event-log-handler": ("null", "only the default is supported"),
    "role": ("default", "the ranks' ROLE_NAME"),
    "module": (False, "run it as python -m would"),
    "no-python": (False, "run it as a program"),
    "run-path": (False, "run it by runpy.run_path"),
    "log-dir": ("", "where logs and error files go"),
    "redirects": ("0", "streams that go to files: 1, 2 or 3 for both; or 0:1,1:2 by local rank"),
    "tee": ("0", "streams that go to files and to the console"),
    "local-ranks-filter": ("", "the local ranks that the console shows"),
    "log-line-prefix-template": ("", "what --tee puts before each line, such as '${rank}: '"),
    "duplicate-stdout-filters": ("", "words whose lines --tee copies to one more file"),
    "duplicate-stderr-filters": ("", "the same for standard error"),
    "node-rank": ("0", "this host's number, if static"),
    "master-addr": ("127.0.0.1", "host 0's address, if static"),
    "master-port": ("", "host 0's port, if static [29500]"),
    "local-addr": ("", "this host's address, in case it has rank 0"),
    "logs-specs": ("", "only the default is supported"),
    "numa-binding": ("", ", ".join(_BINDINGS)),
    "signals-to-handle": ("SIGTERM,SIGINT,SIGHUP,SIGQUIT", "no effect: all are handled"),
    "shutdown-timeout": ("", "the seconds between SIGTERM and SIGKILL [30]"),
    "exit-barrier-timeout": ("", "no effect: the job ends when every rank has"),
    "print-completion": ("", "print the completion script for bash, zsh or tcsh, with shtab"),
    "virtual-local-rank": (False, "each rank sees one GPU, and LOCAL_RANK=0"),
}
_LETTERS = {"module": "-m", "redirects": "-r", "tee": "-t"}
_NO_VARIABLE = ("logs-specs", "numa-binding", "print-completion")
_CHOICES = {
    "rdzv_backend": ("static", "c10d"),
    "start_method": ("spawn", "fork", "forkserver"),
    "event_log_handler": ("null",),
    "logs_specs": ("", "default"),
    "numa_binding": ("", *_BINDINGS),
}
_TIMEOUTS = {"join_timeout": "startup_timeout", "timeout": "startup_timeout"}
_TIMEOUTS |= {"last_call_timeout": "last_call"}
_NEEDLESS = (  # of --rdzv-conf, since there is no store in which hosts meet
    *("read_timeout", "close_timeout", "heartbeat_timeout", "is_host", "store_type", "use_libuv"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)
_RUN_PATH = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}\nSee rankguard-torchrun --help.")


def main() -> None:
    try:
        placement.forget_outer_job(os.environ)
        ours, arguments = _split(sys.argv[1:])
        given = _parser().parse_args(ours)
        if given.print_completion:
            _print_completion(given.print_completion)
        if given.script is None:
            raise Refusal("the script to run is missing\nSee rankguard-torchrun --help.")
        given.arguments = arguments
        start.start(_read(given), None, _command(given))
    except Refusal as refusal:
        cli.refuse(refusal)


def _print_completion(shell: str) -> NoReturn:
    try:
        import shtab
    except ImportError:
        raise Refusal("--print-completion needs the package shtab: pip install shtab", 1) from None
    if shell not in shtab.SUPPORTED_SHELLS:
        raise Refusal(f"--print-completion {shell}: expected {', '.join(shtab.SUPPORTED_SHELLS)}")
    print(shtab.complete(_parser(), shell=shell))
    sys.exit(0)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Up to the script, and after it. argparse would look for our flags among the script's."""
    switches = ["help", *(name for name, (default, _) in FLAGS.items() if default is False)]
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word, at = words[at], at + 1
        if word == "--":
            break
        if word.startswith("--"):
            is_switch = any(name.startswith(word[2:].replace("_", "-")) for name in switches)
            at += not is_switch and "=" not in word
        else:
            at += bool(re.fullmatch("-m*[rt]", word))
    rest = words[at + 1 :]
    return words[: at + 1], rest[1:] if rest[:1] == ["--"] else rest  # torchrun drops that one too


def _parser() -> _Parser:
    parser = _Parser(
        "rankguard-torchrun",
        "%(prog)s [FLAGS] SCRIPT [ARGUMENTS]",
        "Run a job as torchrun would, under rankguard.",
        "Each --some-name is also --some_name, and most are PET_SOME_NAME. rankguard's other "
        "settings come from its RANKGUARD_* variables and files.",
    )
    for name, (default, help) in FLAGS.items():
        under = name.replace("-", "_")
        spellings = dict.fromkeys(filter(None, (_LETTERS.get(name), f"--{name}", f"--{under}")))
        preset = None if name in _NO_VARIABLE else os.environ.get(f"PET_{under.upper()}")
        if default is not False:
            help += f" [{default}]" if default else ""
            parser.add_argument(*spellings, default=preset or default, help=help, metavar="X")
        elif (preset or "0").strip().isdecimal():
            is_on = bool(int(preset or 0))
            parser.add_argument(*spellings, action="store_true", default=is_on, help=help)
        else:
            raise Refusal(f"bad value {preset!r} for PET_{under.upper()}: expected 0 or 1")
    parser.add_argument("script", metavar="SCRIPT", nargs="?")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENTS", default=[])
    return parser


def _read(given: argparse.Namespace) -> options.Reading:
    if given.standalone:
        given.rdzv_backend, given.rdzv_endpoint = "c10d", ""
    for name, choices in _CHOICES.items():
        if (value := getattr(given, name)) not in choices:
            flag, known = "--" + name.replace("_", "-"), ", ".join(filter(None, choices))
            raise Refusal(f"{flag} {value} is not supported. Use one of: {known}")
    flags = {name: getattr(given, name) for name in ("nnodes", "nproc_per_node")} | {"each": "on"}
    flags |= {"max_restarts": given.max_restarts} | _meeting(given)
    reading = options.read(flags, os.environ, _timeouts(given))
    settings = reading.settings
    settings.hosts_may_differ, settings.torchrun = True, _of_ranks(given, flags["rdzv_id"])
    settings.bind = _BINDINGS.get(given.numa_binding, settings.bind)
    if "node_rank" in flags and settings.rdzv_endpoint:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = map(str, settings.rdzv_endpoint)
    if (settings.nproc_per_node or 1) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = given.signals_to_handle
    return reading


def _meeting(given: argparse.Namespace) -> dict[str, str]:
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    is_static, is_alone = given.rdzv_backend == "static", given.nnodes.split(":")[-1] == "1"
    if given.standalone and not is_alone:
        raise Refusal("--standalone is for one host, so --nnodes must be 1")
    if given.standalone or (is_static and is_alone and not given.rdzv_endpoint + given.master_port):
        return {"rdzv_id": str(uuid.uuid4())}
    flags = {"rdzv_id": given.rdzv_id or str(uuid.uuid4().int)}
    if is_static:
        endpoint = given.rdzv_endpoint or f"{given.master_addr}:{given.master_port or 29500}"
        return flags | {"rdzv_endpoint": endpoint, "node_rank": given.node_rank}
    return flags if is_alone else flags | {"rdzv_endpoint": given.rdzv_endpoint or "localhost"}


def _timeouts(given: argparse.Namespace) -> options.Offers:
    grace = given.shutdown_timeout or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "30"
    grace = "0.001" if grace == "0" else grace
    offers = dict.fromkeys(("term_grace", "checkpoint_timeout"), ("--shutdown-timeout", grace))
    offers["startup_timeout"] = "torchrun's default", "600"
    for pair in filter(str.strip, given.rdzv_conf.split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if not value or key not in (*_TIMEOUTS, *_NEEDLESS):
            raise Refusal(f"--rdzv-conf {pair.strip()} is not supported. Remove it")
        if key in _TIMEOUTS:
            offers[_TIMEOUTS[key]] = f"--rdzv-conf {key}", value
    return offers


def _of_ranks(given: argparse.Namespace, run_id: str) -> dict[str, Any]:
    """What features/torchrun/ goes by."""
    base, name = os.path.abspath(given.log_dir or tempfile.gettempdir()), run_id.replace("/", "_")
    folder = os.path.join(base, f"{name[:200]}_{os.urandom(4).hex()}")
    if not re.fullmatch(r"( *[0-9]{1,9} *(,|$))*", given.local_ranks_filter):
        raise Refusal(f"--local-ranks-filter {given.local_ranks_filter}: expected such as 0,1,2")
    streams = {
        "redirects": _by_local_rank("--redirects", given.redirects),
        "tee": _by_local_rank("--tee", given.tee),
        "shown": list(map(int, re.findall("[0-9]+", given.local_ranks_filter))),
    }
    return streams | {
        "reads_output": any(streams.values()),
        "run_id": run_id,
        "role": given.role,
        "prefix": given.log_line_prefix_template,
        "is_virtual": given.virtual_local_rank,
        "address": given.local_addr,
        "folder": None if base == os.devnull else folder,
        "is_temporary": not given.log_dir,
        "words": [_words(given.duplicate_stdout_filters), _words(given.duplicate_stderr_filters)],
        "error_file": os.environ.get("TORCHELASTIC_ERROR_FILE"),
    }


def _by_local_rank(flag: str, text: str) -> dict[str, int]:
    """The key of every rank is empty."""
    if not re.fullmatch(r"[0-3]|[0-9]+:[0-3](,[0-9]+:[0-3])*", text):
        raise Refusal(f"{flag} {text}: expected 0, 1, 2 or 3, or pairs such as 0:1,1:2")
    pairs = (pair.rpartition(":") for pair in text.split(","))
    return {rank: int(streams) for rank, _, streams in pairs if streams != "0"}


def _words(text: str) -> list[str]:
    """A doubled comma stands for itself."""
    return [word.replace(",,", ",") for word in re.findall(r"(?:,,|[^,])+", text)]


def _command(given: argparse.Namespace) -> list[str]:
    program = [given.script, *given.arguments]
    if given.run_path:
        return [sys.executable, "-c", _RUN_PATH, *program]
    if given.no_python and given.module:
        raise Refusal("--no-python and --module do not go together")
    python = [os.environ.get("PYTHON_EXEC") or sys.executable, "-u", *["-m"] * given.module]
    return program if given.no_python else python + program
