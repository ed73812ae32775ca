"""Whether, when and where another attempt runs."""

from math import inf

import pytest
from story import PROBE, TERM, ended, from_all, member, stage, to_all

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages as s
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sites import hostpool, launchline, slurm

CLEAN, SILENT = from_all(p.CleanedUp([])), p.Lost("silent", silent=True, alone=True)


class Story:
    def __init__(self, pool=0, launcher="srun", **settings):
        form = Form(
            "login", None if launcher else 3, launcher, pool=[f"host{n}" for n in range(pool)]
        )
        self.run, self.now = (
            Run(Settings(**{"max_restarts": 9} | settings), form, 0),
            0,
        )
        self.tell(*to_all(s.Prepared()))
        self.join()

    def tell(self, *events):
        self.orders = self.run.step(self.now, events)[1]
        return [order for rank, order in self.orders if rank == HERE]

    def join(self):
        hosts = [host for host, _ in self.run.hosts.plan] or ["host0", "host1", "host2"]
        for rank, host in enumerate(hosts):
            self.tell((rank, member(rank, len(hosts))[1].replace(host=host)), (rank, p.Ready()))

    def fail(self, rank=1, event=None):
        acts = self.tell((rank, event or ended(7)), *from_all(p.RollCallAnswer()), *CLEAN)
        if stage(self.run) == "AwaitingLauncher":
            self.tell(*to_all(s.LauncherGone()))
            acts += self.tell(*to_all(s.Swept([])))
        return acts

    def vetted(self, problem=""):
        return self.tell(*to_all(s.HostChecked(problem)))

    def wait(self):
        """Returns for how long."""
        began, self.now = self.now, getattr(self.run.stage, "until", self.now)
        self.tell(*from_all(p.Ping()))
        return self.now - began

    @property
    def hosts(self):
        return [host for host, _ in self.run.hosts.plan]


def given_up(acts):
    return next(act.why for act in acts if isinstance(act, s.GiveUp))


@pytest.mark.parametrize("fault", [SILENT, p.Lost("died"), PROBE])
def test_a_spare_is_checked_and_takes_a_bad_hosts_place(fault):
    story = Story(pool=5)
    assert story.fail(1, fault)[-1] == s.CheckHost("host3")
    assert story.vetted("ill")[-1] == s.CheckHost("host4")
    story.vetted()
    assert story.wait() == (26 if fault is SILENT else 0) and stage(story.run) == "Attempting"
    assert story.hosts == ["host0", "host4", "host2"] and story.run.excluded == ["host1", "host3"]


def test_a_host_is_left_out_once_it_has_been_first_twice_running():
    story = Story(pool=4)
    for rank in (1, 2, 1):
        assert story.fail(rank)[-1] == s.BeginAttempt()
        story.join()
    assert story.fail(1)[-1] == s.CheckHost("host3")


def test_with_nowhere_to_go_a_silent_host_ends_the_job_at_once():
    story = Story(pool=3)
    assert given_up(story.fail(1, SILENT)) == "host1 was lost (silent); there is no spare host"
    assert stage(story.run) == "Recording"


@pytest.mark.parametrize(("problem", "then"), [("", "Attempting"), ("still ill", "Recording")])
def test_but_one_that_can_be_reached_has_a_second_chance(problem, then):
    story = Story(pool=3)
    assert story.fail(1, PROBE)[-1] == s.CheckHost("host1", is_spare=False)
    story.vetted(problem)
    assert stage(story.run) == then and not story.run.hosts.has_changed


def test_it_shrinks_only_with_no_spare_and_only_to_the_minimum():
    story = Story(pool=4, min_nodes=2)
    story.fail(0, SILENT), story.vetted(), story.wait(), story.join()
    story.fail(1, SILENT), story.wait(), story.join()
    assert story.hosts == ["host3", "host2"] and story.run.attempt.roster.size == 2
    assert given_up(story.fail(1, SILENT)).endswith("no spare host, and --min-nodes is 2")


def test_where_we_cannot_choose_hosts_none_is_left_out():
    story = Story()
    story.fail(1, SILENT), story.wait()
    assert stage(story.run) == "Attempting" and not story.run.excluded


def test_the_delay_doubles_to_its_cap_and_a_long_run_ends_that():
    story, waits = Story(restart_delay=100), []
    for number in range(6):
        for _ in range(2 * (number == 5)):
            story.now += 600
            story.tell((0, p.Progress(True, True, p.HEARTBEATS)), *from_all(p.Ping()))
        story.fail(), waits.append(story.wait()), story.join()
    assert waits == [100, 200, 400, 600, 600, 100]


@pytest.mark.parametrize(
    ("code", "then"), [(63, "Attempting"), (64, "Recording"), (78, "Recording")]
)
def test_some_codes_are_final(code, then):
    story = Story(no_restart_on=[[2, 2], [64, 78]])
    story.fail(1, ended(code))
    assert stage(story.run) == then


@pytest.mark.parametrize(
    ("source", "looks", "counts"),
    [(p.HEARTBEATS, 1, True), (p.OUTPUT, 2, False), (p.OUTPUT, 3, True)],
)
def test_failed_starts_are_counted_in_a_row(source, looks, counts):
    story = Story(max_failed_starts=2)
    story.fail(), story.join()
    for _ in range(looks):
        story.now += 1
        story.tell((0, p.Progress(True, True, source)))
    acts = story.fail()
    assert stage(story.run) == "Attempting" if counts else given_up(acts).startswith("2 attempts")


@pytest.mark.parametrize("form", [{"launcher": ""}, {"warm": True}])
def test_supervisors_stay_and_hear_of_the_next_attempt_before_its_start(form):
    story = Story(on_restart="tell", **form)
    story.fail(), story.wait()
    assert story.tell(*to_all(s.HookDone())) == [s.BeginAttempt(in_place=True)]
    kinds = [type(order) for rank, order in story.orders if rank != HERE]
    assert kinds == [p.RestartInPlace, p.Start, p.Start, p.Start]


def test_a_program_that_uses_mpi_needs_a_new_launch():
    inside, front = Story(launcher=""), Story(warm=True)
    inside.tell((0, p.EnteredMpiInit())), front.tell((0, p.EnteredMpiInit()))
    assert given_up(inside.fail()).startswith("the program uses MPI")
    assert (
        front.fail()[-1] == s.BeginAttempt()
        and front.run.attempt.cold_because == "the program uses MPI"
    )


@pytest.mark.parametrize("sender", [HUB, 2])
def test_a_signal_to_supervisors_that_stay_gives_them_the_failures_code(sender):
    story = Story(warm=True, restart_delay=5)
    story.fail(), story.tell((sender, TERM))
    assert (HUB, p.Exit(7)) in story.orders
    story.tell(*to_all(s.LauncherGone(), s.Swept([])))
    assert stage(story.run) == "Recording"


def test_the_loss_of_one_that_stayed_leads_to_a_new_launch():
    story = Story(warm=True, restart_delay=5)
    story.fail(), story.tell((2, p.Lost("died")))
    story.tell(*to_all(s.LauncherGone(), s.Swept([]))), story.wait()
    assert story.run.restarts == 1 and not story.run.attempt.roster.members


@pytest.mark.parametrize("form", [{}, {"launcher": ""}, {"warm": True}])
def test_a_signal_in_the_instant_in_which_the_hook_ends_cancels_the_restart(form):
    story = Story(on_restart="tell", **form)
    story.fail(), story.tell()
    assert stage(story.run) == "RunningHook"
    story.tell(*to_all(s.HookDone(), TERM))
    assert story.run.restarts == 0 and story.run.attempt.verdict().code == 7


def fail_beside_a_silent_rank(story, seconds):
    """Rank 0 fails, and rank 1 says nothing from then on."""
    story.tell((0, ended(7)), *from_all(p.RollCallAnswer()), CLEAN[0], CLEAN[2])
    while stage(story.run) == "Attempting" and story.now < seconds:
        story.now += 1
        story.tell((0, p.Ping()), (2, p.Ping()))


def test_a_host_that_is_silent_as_the_attempt_ends_is_lost_in_its_time_and_replaced():
    story = Story(pool=4)
    fail_beside_a_silent_rank(story, 999)
    assert story.now == 121 and not story.run.attempt.verdict().left
    story.tell(*to_all(s.LauncherGone(), s.Swept([]))), story.vetted()
    assert story.wait() == 26 and story.hosts == ["host0", "host3", "host2"]


def test_one_that_answers_late_keeps_its_place():
    story = Story(pool=4)
    fail_beside_a_silent_rank(story, 100)
    story.tell(CLEAN[1]), story.tell(*to_all(s.LauncherGone(), s.Swept([])))
    assert story.run.restarts == 1 and story.hosts == ["host0", "host1", "host2"]


@pytest.mark.parametrize("final", [{"max_restarts": 0}, {"no_restart_on": [[7, 7]]}])
def test_it_is_not_waited_for_if_no_restart_could_follow(final):
    story = Story(pool=4, **final)
    fail_beside_a_silent_rank(story, 999)
    assert story.now == 6 and "did not answer" in story.run.attempt.verdict().left[0]


def test_nor_after_a_signal():
    story = Story(pool=4)
    fail_beside_a_silent_rank(story, 50)
    story.tell(*to_all(TERM))
    assert (HUB, p.Exit(7)) in story.orders


def test_a_restart_waits_until_a_supervisor_that_was_never_welcomed_has_left():
    story = Story(pool=4)
    story.fail(), story.tell(*(member(rank, 3) for rank in range(3)))
    story.fail(1, SILENT), story.vetted()
    assert story.wait() == p.WELCOME_WAIT + 120 + 26  # it may start, and be cut off again


def test_a_rank_that_was_clean_before_the_ending_is_not_waited_for():
    story = Story()
    story.tell(*to_all(TERM)), story.tell((1, p.Lost("killed", reachable=True)), (1, ended(137)))
    story.tell(CLEAN[1]), story.tell((0, ended(0)), (2, ended(0)), CLEAN[0], CLEAN[2])
    assert story.run.attempt.is_done and not story.run.attempt.verdict().left


def test_a_signal_ends_a_check():
    story = Story(pool=4)
    story.fail(1, PROBE)
    assert [type(act) for act in story.tell(*to_all(TERM))] == [s.CancelCommand, s.Record]


def test_slurms_lists_of_hosts():
    assert slurm.expand("a[08-10,3],b,r[1-2]n[1]") == [
        "a08",
        "a09",
        "a10",
        "a3",
        "b",
        "r1n1",
        "r2n1",
    ]


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("srun -N2", "n1 n2 n3"),
        ("srun -lx n[1-2]", "n3"),
        ("srun --exclude=n2", "n1 n3"),
        ("srun -r1", ""),
        ("mpirun -n 2", "n1 n2 n3"),
        ("mpirun -H a:2,b -H a", "a b"),
        ("mpirun --hostfile=hosts", "a b 10.0.0.1"),
        ("mpirun -f /dev/null", ""),
    ],
)
def test_the_hosts_that_a_line_may_use(line, hosts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "1"), monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    (tmp_path / "hosts").write_bytes(b"# ours\r\n a slots=2\r\n\r\nme@b:4 # new\n10.0.0.1")
    assert hostpool.of(launchline.parse([*line.split(), "--", "true"])) == hosts.split()


@pytest.mark.parametrize(("pause", "then"), [(50, "Attempting"), (20, "Recording")])
def test_only_restarts_within_the_window_count(pause, then):
    story = Story(max_restarts=2, restart_window=60, peer_timeout=inf)
    for _ in range(2):
        story.fail(), story.join()
        story.now += pause
    acts = story.fail()
    assert stage(story.run) == then
    assert pause == 50 or "allows 2 within 60 s" in given_up(acts)


@pytest.mark.parametrize(("pool", "timeout"), [(4, 20), (3, 120)])
def test_the_peer_timeout_is_short_only_if_there_is_somewhere_to_go(pool, timeout):
    story = Story(pool=pool, may_shorten_peer_timeout=True)
    story.now = timeout - 1
    story.tell((0, p.Ping()), (2, p.Ping()))
    assert not story.run.contact.losses
    story.now = timeout + 5
    story.tell((0, p.Ping()), (2, p.Ping()))
    assert list(story.run.contact.losses) == [1]


def test_an_error_that_follows_its_rank_clears_the_first_host():
    story = Story(pool=5)
    story.fail(), story.join()
    assert story.fail()[-1] == s.CheckHost("host3")
    story.vetted(), story.join()
    for _ in range(3):
        assert story.fail()[-1] == s.BeginAttempt()
        story.join()
    assert story.hosts == ["host0", "host3", "host2"] and story.run.excluded == []


@pytest.mark.parametrize(("has_saved", "then"), [(True, "Attempting"), (False, "Recording")])
def test_with_a_checkpoint_folder_only_a_new_save_makes_a_start_good(has_saved, then):
    story = Story(max_failed_starts=1, checkpoint_dir="saves")
    story.tell((0, p.Progress(True, True, p.HEARTBEATS)))
    assert story.fail()[-1] == s.CheckSaves()
    story.tell(*to_all(s.SavesChecked(has_saved)))
    assert stage(story.run) == then


@pytest.mark.parametrize(("first_start", "limit"), [(10, 300), (100, 1040)])
def test_auto_compares_a_restart_with_the_first_start(first_start, limit):
    story = Story(learns_stall=True, peer_timeout=inf)
    assert story.run.attempt.stalls_at == inf
    for story.now in range(first_start, first_start + 5):
        story.tell((0, p.Progress(True, True, p.HEARTBEATS)))
    story.fail(), story.join()
    assert 0 <= story.run.attempt.stalls_at - story.now - limit <= 5  # for the last look


FELL = p.HardwareEvent("GPU 3", "fell off the bus (Xid 79)", "fault", 79)


def test_a_host_whose_gpu_has_failed_is_left_at_once_whichever_rank_failed_first():
    story = Story(pool=4)
    story.tell((2, FELL))
    assert story.fail(0)[-1] == s.CheckHost("host3")
    story.vetted(), story.wait()
    assert story.hosts == ["host0", "host1", "host3"]


@pytest.mark.parametrize(("steps", "is_blamed"), [(4, True), (5, False)])
def test_a_fault_that_the_job_has_outlived_explains_nothing(steps, is_blamed):
    story = Story(pool=4)
    story.tell((2, FELL), *from_all(p.GpusAnswered()))
    for story.now in range(61, 61 + steps):
        story.tell(*from_all(p.Progress(True, True, p.OUTPUT)))
    attempt = story.run.attempt
    assert isinstance(story.fail(0)[-1], s.CheckHost) == is_blamed
    assert ("Xid 79" in attempt.verdict().causes[0].message) == is_blamed
    assert not attempt.verdict().gpus_are_well


@pytest.mark.parametrize("pool", [0, 3, 4])
def test_a_host_with_a_process_that_never_dies_gets_no_second_chance(pool):
    story = Story(pool=pool)
    story.tell((0, ended(7)), *from_all(p.RollCallAnswer()))
    acts = story.fail(2, p.CleanedUp([], stuck=("pid 9",), unusable="pid 9 had not exited"))
    if pool == 4:
        assert acts[-1] == s.CheckHost("host3")
    else:
        why = "host2 cannot be used (pid 9 had not exited); there is no spare host"
        assert given_up(acts) == why


def test_a_hardware_fault_is_requeued_away_from_its_node():
    story = Story(max_restarts=0, requeue=1)
    story.run.attempt.roster.members[2] = member(2, 3, node="node2")[1]
    story.tell((2, FELL)), story.fail(0)
    assert story.tell(*to_all(s.Recorded())) == [s.Requeue(True, ("node2",))]
