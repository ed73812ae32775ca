"""With one command on each host: when the first attempt starts."""

import pytest
from story import stage, to_all

from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages as s
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form

HASTY = {"last_call": 1, "peer_timeout": 8, "term_grace": 2}


@pytest.mark.parametrize(
    ("nodes", "present", "has_endpoint", "chosen", "starts_at"),
    [
        ((1, 3), 1, True, {"may_shorten_peer_timeout": True}, 30),
        ((1, 3), 1, True, {"may_shorten_peer_timeout": True, "last_call": 1}, 29),
        ((1, 3), 1, True, HASTY, 14),
        ((2, 4), 2, True, HASTY, 14),
        ((2, 4), 3, True, HASTY, 1),  # the one that is absent could run no job alone
        ((1, 3), 1, False, HASTY, 1),  # under a launcher, no host comes back
        ((1, 3), 3, True, HASTY, 0),
        ((3, 3), 3, True, HASTY, 0),
    ],
)
def test_hosts_wait_for_a_call_if_the_absent_ones_could_be_running_the_job(
    nodes, present, has_endpoint, chosen, starts_at
):
    form = Form("a", None, "hosts", nodes=nodes, hosts_may_return=has_endpoint)
    run = Run(Settings(nnodes=nodes, **chosen), form, 0)
    hosts = [[name, 1, True] for name in "abcd"[:present]]
    run.step(0, to_all(s.Prepared(), s.HostsChanged(hosts)))
    run.step(max(starts_at - 0.1, 0), [])
    assert stage(run) == ("AwaitingHosts" if starts_at else "Attempting")
    run.step(starts_at, [])
    assert stage(run) == "Attempting"
