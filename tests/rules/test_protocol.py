"""Messages."""

import pytest

from rankguard_launcher.model import protocol as p


def test_kinds_differ_though_their_fields_agree():
    assert p.Ready() == p.Ready() != p.Ping() and p.Exit(1) != p.Deliver(1)


def test_a_message_is_frozen_and_whole():
    with pytest.raises(AttributeError):
        p.Exit(1).code = 0
    for wrong in (lambda: p.Exit(), lambda: p.Exit(1, 2), lambda: p.Exit(1, status=2)):
        with pytest.raises(TypeError):
            wrong()


def test_what_a_later_release_adds_is_ignored():
    assert p.decode([*p.encode(p.Exit(3)), "more"]) == p.Exit(3)
    assert p.decode(["Novel", 1]) == p.Ping()


def test_what_an_earlier_release_leaves_out_has_its_default():
    assert p.decode(["Signalled", 15]) == p.Signalled(15, again=False)
