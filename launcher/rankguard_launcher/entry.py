"""Where our own interpreters begin: the two commands, a client's helpers, an agent, and more.

They run in the job's environment, which is meant for the job's Python and not for ours.
"""

import _signal  # type: ignore[import-not-found]
import gc
import os
import sys


def main() -> None:
    if sys.argv[1:] == ["--as-task"]:  # see sites/containers.py
        _become_thin_parent()
    _prepare()
    from rankguard_launcher.commands import cli

    cli.main()


def torchrun() -> None:
    _prepare()
    from rankguard_launcher.commands.torchrun import main

    main()


def own() -> None:
    """For `rankguard.start`. The first argument is the descriptor of a socket to its caller."""
    _prepare()
    from rankguard_launcher.commands import cli

    os.set_inheritable(owner := int(sys.argv.pop(1)), False)
    cli.main(owner)


def locate() -> None:
    _prepare()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    from rankguard_launcher.commands.locate import main

    main()


def agent() -> None:
    """For a thin parent. The argument is the descriptor of the agent's listener."""
    _prepare()
    from rankguard_launcher.launch import by_ticket

    by_ticket.main(int(sys.argv[1]))


def take_over() -> None:
    _prepare()
    from rankguard_launcher.drivers import takeover

    takeover.as_parent()


def check_host() -> None:
    _prepare()
    from rankguard_launcher.launch import host_check

    host_check.main()


def helper() -> None:
    """The argument is the name of a module of ours, whose `main` this runs."""
    _prepare()
    __import__(sys.argv[1], fromlist=["main"]).main()


def _become_thin_parent() -> None:
    _undo_locale_coercion()
    from rankguard_launcher.system import python

    argv = python.thin_parent("main", "0")
    os.execv(argv[0], argv)


def _prepare() -> None:
    # Before anything slow, so that an early signal is kept for the job instead of killing us.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    gc.set_threshold(50_000)  # past what start-up allocates, none of which is garbage
    # A project's own signal.py or click.py must not stand in for the one that we need.
    theirs = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(":")))
    sys.path.sort(key=theirs.__contains__)
    if sys.warnoptions:
        import warnings

        warnings.simplefilter("ignore")
    _undo_locale_coercion()
    # Python can neither pass on a variable with no name, nor unset it.
    vars(os.environ)["_data"].pop(b"", None)


def _undo_locale_coercion() -> None:
    """In the C locale, Python exports LC_CTYPE=C.UTF-8, which would change `wc` and `sort`."""
    with open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    os.environ.pop("LC_CTYPE", None)
    if b"LC_CTYPE" in given:
        os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]
