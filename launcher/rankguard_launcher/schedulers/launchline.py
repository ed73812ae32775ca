"""Finding where srun's or mpirun's options end and the job's command begins."""

import os

from rankguard_launcher.text import Refusal

LAUNCHERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun")


def _arities(*groups: str) -> dict[str, int]:
    """Options that take no separate word, one, and two."""
    return {name: arity for arity, names in enumerate(groups) for name in names.split()}


# An option whose value is optional takes it only after "=", so it counts as taking none.
_SRUN = _arities(
    """bcast compress contiguous disable-status exact exclusive external-launcher help hold
    immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill overcommit overlap
    oversubscribe preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports send-libs
    spread-job test-only unbuffered usage use-min-nodes verbose version x11""",
    """account acctg-freq bb bbf bcast-exclude begin chdir cluster cluster-constraint clusters
    comment constraint container container-id core-spec cores-per-socket cpu-bind cpu_bind cpu-freq
    cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution epilog
    error exclude export extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags het-group hint input job-name jobid licenses
    mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus mpi msg-timeout
    network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node
    ntasks-per-socket ntasks-per-tres open-mode output partition power prefer priority profile
    prolog qos relative reservation segment signal slurmd-debug sockets-per-node switches
    task-epilog task-prolog tasks-per-node thread-spec threads threads-per-core time time-min tmp
    tres-bind tres-per-task uid wait wckey""",
)
_SRUN_SWITCHES, _SRUN_OPTIONAL, _SRUN_VALUED = "EHOQVXZhlsuv", "IKk", "ABCDFGJLMNSTWbcdeimnopqrtwx"

# Open MPI's and Hydra's together, with one dash or two. No name means different things to them.
_MPIRUN = _arities(
    """allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot debug-daemons disable-x
    disable-auto-cleanup disable-hostname-propagation display-allocation display-map enable-x
    envall envnone genvall genvnone l leave-session-attached merge-stderr-to-stdout nolocal
    nooversubscribe noprefix oversubscribe pernode pmi-port prepend-rank print-all-exitcodes q
    quiet report-bindings tag-output timestamp-output use-hwthread-cpus v verbose xml""",
    """H N am bind-to bootstrap c cpu-list cpu-set cpus-per-proc cpus-per-rank default-hostfile
    demux display envlist errfile-pattern f genvlist gpus-per-proc host hostfile hosts iface
    launcher launcher-exec launch-agent localhost machinefile map-by membind n np npernode
    npersocket outfile-pattern output output-filename path perhost ppn prefix prepend-pattern
    rank-by rankfile rankmap rf rmk stdin timeout topolib tune usize wd wdir x""",
    "env genv gmca mca omca pmixmca prtemca",
)
_MANY_PROGRAMS = ("multi-prog", "configfile", "app", ":")


def is_launcher(program: str) -> bool:
    return os.path.basename(program).partition(".")[0] in LAUNCHERS


def is_srun(program: str) -> bool:
    return os.path.basename(program) == "srun"


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the launcher with its options, and the command."""
    name, at = os.path.basename(words[0]), 1
    while at < len(words) and words[at] != "--" and words[at].startswith(("-", ":")):
        word = words[at]
        if word.lstrip("-") in _MANY_PROGRAMS:
            raise Refusal(
                f"rankguard in front of {name} runs one command, so it cannot take {word!r}. "
                f"Put rankguard inside instead, before each command."
            )
        arity = _srun_arity(word) if is_srun(name) else _mpirun_arity(words[at : at + 2])
        if arity is not None:
            at += 1 + arity
        elif "--" in words[at:]:
            at = words.index("--", at)
        elif words[at + 1 : at + 2] and words[at + 1].startswith("-"):
            at += 1
        else:
            raise Refusal(
                f"cannot tell whether {name}'s option {word} takes a value. Put -- before your "
                f"command: rankguard {' '.join(words[: at + 1])} ... -- COMMAND"
            )
    command = words[at + 1 :] if words[at : at + 1] == ["--"] else words[at:]
    if not command:
        raise Refusal(f"no command follows {name}'s options: rankguard {name} OPTIONS [--] COMMAND")
    return words[:at], command


def _srun_arity(word: str) -> int | None:
    if word.startswith("--"):
        if "=" in word:
            return 0
        name = word[2:]  # getopt accepts any abbreviation that is not ambiguous
        arities = {arity for known, arity in _SRUN.items() if known.startswith(name)}
        return _SRUN.get(name, arities.pop() if len(arities) == 1 else None)
    rest = word[1:].lstrip(_SRUN_SWITCHES)
    if not rest or rest[0] in _SRUN_OPTIONAL:
        return 0
    return int(len(rest) == 1) if rest[0] in _SRUN_VALUED else None


def _mpirun_arity(words: list[str]) -> int | None:
    name = words[0].lstrip("-")
    if "=" in name or (name[:1] == "n" and name[1:].isdigit()):
        return 0
    if name in ("env", "genv") and "=" in words[-1]:
        return 1
    return _MPIRUN.get(name)
