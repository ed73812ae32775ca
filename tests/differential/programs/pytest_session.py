# run: python -B -m pytest -q -p no:cacheprovider -W error task.py
# builds: mpich oldest newest
# forms: local inside front
# varies: in [\d.]+s
# ranks: 1
import argparse
import os
import sys

import pytest


def test_exit():
    with pytest.raises(SystemExit):
        sys.exit(3)


def test_usage(capsys):
    with pytest.raises(SystemExit):
        argparse.ArgumentParser().parse_args(["--wrong"])
    assert "--wrong" in capsys.readouterr().err


def test_capture(capfd):
    os.system("echo error >&2")
    assert capfd.readouterr().err == "error\n"


@pytest.mark.xfail(strict=True)
def test_failure():
    raise ValueError
