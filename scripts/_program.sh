# Sourced by the stacks of real programs, in place of _stack.sh. They run a program on the Slurm lab,
# bare and with rankguard in front of srun, and compare the two runs. Each stack has these functions:
#
#   job ENDING      print the arguments of srun. The job is short if ENDING is "healthy", or else endless
#   is_under_way    succeed once an endless job may be ended
#   outcome ENDING  print what must be the same in both runs, and fail if the results are not whole
#
# All three run in the job's folder, where the job's output is in the file `output`.
source "$(dirname "${BASH_SOURCE[0]}")/_stack.sh"

# on_machine PACKAGE...: the programs are built on the machine's Open MPI, and run under its Slurm.
on_machine() {
    local packages=(slurm-wlm munge iproute2 libpmix-dev openmpi-bin "$@")
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) == installed ]] ||
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
            "${packages[@]}" >/dev/null
    [[ -x .venvs/system/bin/rankguard ]] || venv system . numpy
}

version_of() { dpkg-query -W -f '${source:Upstream-Version}' "$1" | grep -Po '^[0-9.]*[0-9]'; }

lab() { "$checkout/ci/slurm-lab" run "$work/lab" "$@"; }

# start_lab VENV: two nodes, on which every process of a job gets Slurm's signals.
start_lab() {
    export PATH=$venvs/$1/bin:$PATH OMP_NUM_THREADS=1 OMPI_MCA_mpi_yield_when_idle=1
    SLURM_LAB_PROCTRACK=linuxproc "$checkout/ci/slurm-lab" up "$work/lab" 2 >&2
}

has_ended() { [[ ! $(lab squeue --noheader --jobs "$1") ]]; }

# left_since CENSUS: print what has come since then, and has not gone after five seconds.
left_since() {
    local tries
    for tries in {1..50}; do
        census >"$work/after"
        grep -vxF "$1" "$work/after" >"$work/left" || return 0
        sleep 0.1
    done
    sed 's/^/left behind: /' "$work/left"
}

# run_job ENDING [rankguard]: run one job in the current folder, and print how it went.
run_job() {
    local id before
    before=$(census)
    id=$(lab sbatch --parsable -N 2 --output output --wrap "${2:-} srun -N 2 -n 2 $(job "$1")")
    [[ $1 == healthy ]] || patience=120 await is_under_way
    case $1 in
        time-limit) lab scontrol update JobId="$id" EndTime=now+1 ;;
        scancel) lab scancel "$id" ;;
    esac
    patience=120 await has_ended "$id"
    lab scontrol show job "$id" | grep -o 'JobState=[A-Z]*'
    left_since "$before"
    outcome "$1" || echo "the results are not whole"
}

# same NAME BARE GUARDED: the files are two runs' reports. Nothing may be wrong with either.
same() {
    local problem
    if grep -q 'not whole' "$2"; then
        problem="the bare run itself failed"
    elif grep -q '^left behind' "$3" || ! cmp -s <(grep -v '^left behind' "$2") "$3"; then
        problem="the runs differ"
    else
        return 0
    fi
    {
        echo "${0##*/}, $1: $problem"
        tail -n 25 "$2" "$3" "${2%.report}/output" "${3%.report}/output"
    } >&2
    return 1
}

# compare: print the last cell of the row. It fails if any comparison does.
compare() {
    local ending count repeat form cell= code=0
    for ending in healthy time-limit scancel; do
        count=0
        for ((repeat = 0; repeat < REPEATS; repeat++)); do
            for form in bare rankguard; do
                rm -rf "${work:?}/$form" && mkdir "$work/$form"
                (cd "$work/$form" && run_job "$ending" "${form#bare}") >"$work/$form.report" || exit
            done
            same "$ending" "$work"/{bare,rankguard}.report && count=$((count + 1)) || code=1
        done
        cell+="${cell:+; }${ending/-/ } ($count of $REPEATS)"
    done
    echo "As bare on two nodes: $cell"
    return "$code"
}
