"""In which order a rank's processes get TERM and KILL, and when its GPU memory is free."""

from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from types import SimpleNamespace

import pytest

from rankguard_launcher.rules.ending.ending import DEATH_WAIT, Ending
from rankguard_launcher.rules.ending.gpu_memory import still_held
from rankguard_launcher.rules.ending.leftovers import BYTES, SETTLE, AfterFailure, Followers

GRACE, DEADLINE = 30, 120
_USUAL = {"input_pipe": "", "outputs": set(), "positions": set(), "nap": None}
_USUAL |= dict.fromkeys(("written", "writes", "seconds"), 0)
_USUAL |= dict.fromkeys(("is_shell", "is_cleaner", "is_running", "survives_term"), False)
_USUAL |= {"has_unread_input": False}


def process(pid, parent=1, state="S", exiting=False, **answers):
    methods = {name: lambda value=value: value for name, value in (_USUAL | answers).items()}
    fields = {"pid": pid, "parent": parent, "key": (pid, 0), "state": state, "exiting": exiting}
    return SimpleNamespace(**fields, **methods)


def get(signum, signals):
    return [one.pid for one, each in signals if each == signum]


def test_a_script_is_suspended_before_its_command_gets_term():
    family = process(2, is_shell=True), process(3, parent=2)
    signals = Ending(0, GRACE, DEADLINE, family).look(0, family, ())
    order = [(2, SIGSTOP), (2, SIGTERM), (3, SIGTERM), (2, SIGCONT), (3, SIGCONT)]
    assert [(one.pid, signum) for one, signum in signals] == order


def test_a_filter_outlives_the_program_that_writes_to_it():
    program, tee = process(2, outputs={"pipe:1"}), process(3, input_pipe="pipe:1")
    here_document = process(4, input_pipe="pipe:2")
    family = program, tee, here_document
    ending = Ending(0, GRACE, DEADLINE, family)
    assert get(SIGTERM, ending.look(0, family, ())) == [2, 4]
    assert ending.look(1, [tee], ()) == ending.look(1 + SETTLE, [tee], ()) == []
    assert get(SIGTERM, ending.look(1.1 + SETTLE, [tee], ())) == [3]


def test_a_program_in_its_exit_handlers_is_spared_with_its_kin_until_the_deadline():
    kin = process(2, is_shell=True), process(3, parent=2), process(4, parent=3), process(5, 2)
    other = process(6)
    ending = Ending(0, GRACE, DEADLINE, [*kin, other])
    assert get(SIGTERM, ending.look(0, [*kin, other], leaving=[3])) == [6]
    assert ending.look(DEADLINE - 1, kin, leaving=[3]) == [] and ending.spares_some
    assert get(SIGTERM, ending.look(DEADLINE, kin, leaving=[3])) == [2, 3, 4, 5]
    assert ending.cut == list(kin)


def test_the_child_of_a_stray_that_survives_term_is_ended_only_after_it():
    script, command = process(2, survives_term=True), process(3, parent=2)
    ending = Ending(0, GRACE, DEADLINE, running=())
    assert get(SIGTERM, ending.look(0, [script, command], ())) == [2]
    assert ending.look(1, [script, command], ()) == []
    assert get(SIGTERM, ending.look(2, [command], ())) == [3]
    assert ending.strays == [script, command]


def test_kill_comes_after_the_grace_or_once_the_rank_is_stuck():
    family = [process(2)]
    patient, hasty = (Ending(0, GRACE, DEADLINE, family) for _ in range(2))
    for ending in (patient, hasty):
        ending.look(0, family, ())
    hasty.kill_those_that_had_term(5)
    assert get(SIGKILL, hasty.look(5, family, ())) == [2]
    assert patient.look(GRACE - 1, family, ()) == []
    assert get(SIGKILL, patient.look(GRACE, family, ())) == [2]


@pytest.mark.parametrize(("exiting", "waits"), [(True, DEATH_WAIT), (False, 0.5)])
def test_we_wait_long_only_for_a_process_that_kill_has_reached(exiting, waits):
    family = [process(2, exiting=exiting)]
    ending = Ending(0, GRACE, DEADLINE, family)
    ending.look(0, family, ()), ending.look(GRACE, family, ())
    assert ending.dying == []
    ending.look(GRACE + waits, family, ())
    assert ending.dying == family * exiting and not ending.gives_up
    ending.look(GRACE + waits + 0.1, family, ())
    assert ending.gives_up


@pytest.mark.parametrize(
    ("leftover", "is_spared"),
    [({}, False), ({"is_running": True}, True), ({"is_running": True, "state": "T"}, False),
     ({"nap": 1}, True), ({"nap": 60}, False)],
)  # fmt: skip
def test_after_a_failure_only_a_leftover_that_runs_or_naps_gets_time(leftover, is_spared):
    rules = AfterFailure(0, DEADLINE, may_compute=False)
    assert rules.is_at_work(process(2, **leftover), 0) == is_spared
    assert not rules.is_at_work(process(2, **leftover), SETTLE)


def test_a_leftover_that_goes_on_writing_is_spared_until_the_deadline():
    rules = AfterFailure(0, DEADLINE, may_compute=False)
    spared = [now for now in range(200) if rules.is_at_work(process(2, written=now * BYTES), now)]
    assert spared == list(range(1, DEADLINE))


@pytest.mark.parametrize(
    ("reader", "is_spared"), [({}, True), ({"state": "T"}, False), ({"nap": DEADLINE}, False)]
)
def test_a_filter_with_unread_input_is_spared_if_it_can_read_it_in_time(reader, is_spared):
    tee = process(2, has_unread_input=True, **reader)
    assert Followers(0, DEADLINE).is_at_work(tee, 2 * SETTLE) == is_spared


@pytest.mark.parametrize(
    ("before", "now", "held"),
    [
        ((100, {}), (100, {}), 0),
        ((100, {}), (400, {7: 300}), 300),
        ((100, {}), (9100, {8: 9000}), 0),  # another job has started
        ((100, {}), (612, {}), 0),
        ((100, {}), (613, {}), 513),
        ((4100, {8: 4000}), (3100, {7: 1000}), 3000),  # and another has ended
        ((None, {}), (9000, {}), 0),
    ],
)
def test_which_gpu_memory_is_still_the_jobs(before, now, held):
    """In MiB, in all and by pid. The job's pid was 7."""

    def reading(memory, users):
        listed = [(pid, size << 20) for pid, size in users.items()]
        return SimpleNamespace(memory=memory and memory << 20, users=listed)

    assert still_held(reading(*before), reading(*now), {7}) == held << 20
