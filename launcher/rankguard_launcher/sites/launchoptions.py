"""How many words each option of srun and of mpirun takes."""


def _arities(*groups: str) -> dict[str, int]:
    """Options that take no separate word, one, and two."""
    return {name: arity for arity, names in enumerate(groups) for name in names.split()}


# An option whose value is optional takes it only after "=", so it counts as taking none.
# The last lines of each group are those of the plugin pyxis.
SRUN = _arities(
    """bcast compress consolidate-segments contiguous debugger-test disable-status exact exclusive
    external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog nice
    no-allocate no-kill oom-kill-step overcommit overlap oversubscribe preserve-env propagate pty
    quiet quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments stepmgr test-only
    unbuffered usage use-min-nodes verbose version wait-for-children whole x11
    container-entrypoint container-entrypoint-log container-mount-home container-readonly
    container-remap-root container-writable no-container-entrypoint no-container-mount-home
    no-container-remap-root""",
    """accel-bind account acctg-freq bb bbf bcast-exclude begin chdir cluster cluster-constraint
    clusters comment constraint container container-id core-spec cores-per-socket cpu-bind cpu_bind
    cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution epilog error
    exclude export extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket
    gpus-per-task gres gres-flags het-group hint input job-name jobid licenses mail-type mail-user
    mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus mpi msg-timeout network nodefile nodelist
    nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres
    open-mode output pack-group partition power prefer priority profile prolog qos relative
    reservation segment signal slurmd-debug sockets-per-node switches task-epilog task-prolog
    tasks-per-node thread-spec threads threads-per-core time time-min tmp tres-bind tres-per-task
    uid wait wckey
    container-env container-image container-mounts container-name container-save
    container-workdir""",
)
_SRUN_SWITCHES, _SRUN_OPTIONAL, _SRUN_VALUED = "EHOQVXZhlsuv", "IKk", "ABCDFGJLMNSTWbcdeimnopqrtwx"

# With one dash or two.
HYDRA = _arities(
    """disable-auto-cleanup disable-hostname-propagation disable-x enable-auto-cleanup
    enable-hostname-propagation enable-x envall envnone genvall genvnone hybrid-hosts info l
    pmi-port prepend-rank print-all-exitcodes profile report-bindings skip-launch-node v verbose""",
    """bind-to binding bootstrap bootstrap-exec configfile demux envlist errfile errfile-pattern f
    genvlist gpu-subdevs-per-proc gpus-per-proc host hostfile hostlist hosts iface launcher
    launcher-exec localhost machine machinefile machinelist machines map-by membind
    memory-alloc-kinds n nameserver np order-nodes outfile outfile-pattern output-from perhost ppn
    prepend-pattern rankmap rmk topolib usize wdir""",
    "env genv",
)
_OPEN_MPI = _arities(
    """V allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous debug
    debug-daemons debug-daemons-file debug-devel disable-recovery display-allocation display-comm
    display-comm-finalize display-devel-allocation display-devel-map display-diffable-map
    display-map do-not-launch do-not-resolve enable-instant-on-support enable-recovery
    fwd-environment fwd-mpirun-port get-stack-traces h help hetero-nodes index-argv-by-rank
    leave-session-attached merge-stderr-to-stdout no-aggregate-help no-app-prefix no-ready-msg
    nolocal nooversubscribe noprefix novm output-proctable oversubscribe pernode preload-binary q
    quiet report-bindings report-child-jobs-separately report-state-on-timeout
    set-cwd-to-session-dir set-sid show-progress stop-in-app stop-in-init stop-on-exec system-server
    tag-output timestamp-output tv use-hwthread-cpus use-regexp v verbose version xml""",
    """H N add-host add-hostfile am amca app app-pmix-prefix bind-to c cartofile cf cpu-list cpu-set
    cpus-per-proc cpus-per-rank debugger default-hostfile display forward-signals gpu-support hnp
    host hostfile initial-errhandler keepalive launch-agent machinefile map-by max-restarts
    max-vm-size memory-alloc-kinds n np npernode npersocket ompi-server output output-directory
    output-filename path personality pmix-prefix ppr prefix preload-files pset rank-by rankfile
    report-events report-pid report-uri rf runtime-options set-env singleton spawn-timeout stdin
    stream-buffering timeout tmpdir tune unset-env wd wdir with-ft x xml-file xterm""",
    "append-env gmca gomca gpmixmca mca omca pmixmca prepend-env prtemca",
)
_INTEL_MPI = _arities(
    "aps gdb mps prepend-timestamp print-rank-map prot silent-abort",
    "cpu-bind gdb-args gtool gtoolfile hosts-group",
)
_PALS = _arities(
    """abort-on-failure exclusive label line-buffer no-abort-on-failure no-label no-line-buffer
    no-sstartup no-transfer shared sstartup transfer""",
    "cpu-bind depth exclude-tasks include-tasks mem-bind pmi procinfo-file rlimits soft umask",
)
MPIRUN = HYDRA | _OPEN_MPI | _INTEL_MPI | _PALS
VARYING = ("d", "s", "dvm", "display-topo")  # a switch to one mpirun, and not to another


def of_srun(word: str) -> tuple[str, int | None]:
    """The option's full name, and how many more words it takes, if that is known."""
    if word.startswith("--"):
        name, has_value, _ = word[2:].partition("=")
        # getopt accepts any abbreviation that is not ambiguous.
        meant = [name] if name in SRUN else [known for known in SRUN if known.startswith(name)]
        arities = {0} if has_value else {SRUN[known] for known in meant}
        return meant[0] if len(meant) == 1 else name, arities.pop() if len(arities) == 1 else None
    rest = word[1:].lstrip(_SRUN_SWITCHES)
    if not rest or rest[0] in _SRUN_OPTIONAL:
        return word, 0
    return word, int(len(rest) == 1) if rest[0] in _SRUN_VALUED else None


def srun_setting(words: list[str]) -> tuple[str, str]:
    """An option's long name, if it is one that chooses hosts or GPUs, and its value."""
    if words[0].startswith("--"):
        name, attached = of_srun(words[0])[0], words[0].partition("=")[2]
    else:
        rest = words[0][1:].lstrip(_SRUN_SWITCHES)
        name, attached = {"x": "exclude", "r": "relative", "G": "gpus"}.get(rest[:1], ""), rest[1:]
    return name, words[1] if words[1:] else attached


def of_mpirun(word: str, following: str) -> tuple[str, int | None]:
    name, has_value, value = word.lstrip("-").partition("=")
    if name[:1] == "n" and name[1:].isdigit():
        return "n", 0
    arity = MPIRUN.get(name)
    if name in ("env", "genv") and "=" in (value if has_value else following):
        arity = 1  # NAME=VALUE is one word
    return name, max((arity or 0) - 1, 0) if has_value else arity
