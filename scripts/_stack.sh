# Sourced by the files in scripts/stacks. Each has a function `set_up`, a function `trial` that prints
# its row, and ends with `main`. They need root, micromamba, gcc, iproute2 and Debian's apt.
set -euo pipefail
script=$(realpath "$0")
cd "${script%/*}/../.."
checkout=$PWD venvs=$PWD/.venvs root=
source scripts/_venv.sh

die() { echo "${0##*/}: $*" >&2; exit 1; }

# conda NAME PACKAGE...: make .venvs/NAME from conda-forge, unless it is current.
conda() {
    local dir=$PWD/.venvs/$1
    [[ $(cat "$dir/.packages" 2>/dev/null) != "${*:2}" ]] || return 0
    echo "setting up .venvs/$1" >&2
    rm -rf "$dir"
    micromamba create --quiet --yes --prefix "$dir" --override-channels --channel conda-forge \
        "${@:2}" >&2
    echo "${*:2}" >"$dir/.packages"
}

# portable_venv NAME REQUIREMENT...: on a Python that any user can run, in any root.
portable_venv() {
    conda compat-python python=3.12
    PYTHON=$PWD/.venvs/compat-python/bin/python venv "$@"
}

# debian PACKAGE...: run the trial in a Debian 13 with these. The machine's packages stay as they are.
debian() {
    local tool
    root=$venvs/compat-debian
    if [[ ! -e $root/usr/sbin/policy-rc.d ]]; then
        echo "setting up .venvs/compat-debian" >&2
        tool=$(mktemp -d)
        (cd "$tool" && apt-get -qq download debootstrap && dpkg -x debootstrap_*.deb .)
        rm -rf "$root"
        DEBOOTSTRAP_DIR=$tool/usr/share/debootstrap unshare --mount --pid --fork \
            "$tool/usr/sbin/debootstrap" --variant=minbase trixie "$root" >/dev/null
        rm -r "$tool"
        install /dev/stdin "$root/usr/sbin/policy-rc.d" <<<$'#!/bin/sh\nexit 101' # start no daemon
    fi
    cp /etc/hosts /etc/resolv.conf "$root/etc"
    DEBIAN_FRONTEND=noninteractive LC_ALL=C unshare --pid --fork --mount-proc --root "$root" \
        apt-get install -qq -y --no-install-recommends iproute2 procps "$@" >"$root/apt.log" 2>&1 ||
        die "cannot install $*: see $root/apt.log"
}

# The trial is the first process of a machine of its own, with no route out, so all that it starts
# ends with it. What it changes in the Debian root is kept in memory.
main() {
    local folder
    if (($$ != 1)); then
        ((EUID == 0)) || die "must be run as root, to create namespaces"
        set_up
        work=$(mktemp -d /tmp/compat.XXXXXX)
        trap 'rmdir "$work"' EXIT
        unshare --mount --net --uts --ipc --pid --fork --kill-child --mount-proc \
            env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin work="$work" in_root="$root" \
            REPEATS="${REPEATS:-1}" "$script" </dev/null
        return
    fi
    mount -t tmpfs tmpfs "$work"
    if [[ $in_root ]]; then
        mkdir "$work"/{upper,work,root}
        mount -t overlay -o "lowerdir=$in_root,upperdir=$work/upper,workdir=$work/work" overlay "$work/root"
        mkdir -m 1777 "$work/root$work"
        for folder in /dev /proc /sys "$checkout"; do
            mkdir -p "$work/root$folder"
            mount --rbind "$folder" "$work/root$folder"
        done
        cd "$work/root"
        pivot_root . mnt # not chroot, which nsenter would undo
    fi
    cd "$work"
    cp -r "$checkout"/scripts/compat-jobs/* .
    export HOME=$work RANKGUARD_STATE_DIR=$work/state PYTHONDONTWRITEBYTECODE=1 LC_ALL=C.UTF-8
    printf '127.0.0.1 localhost\n10.78.0.9 head\n10.78.0.1 node1\n10.78.0.2 node2\n' >hosts
    mount --bind hosts /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    hostname head
    ip link set lo up
    ip link add eth0 up type bridge
    ip address add 10.78.0.9/24 dev eth0
    mount -t sysfs sysfs /sys # shows our own interfaces
    trial
}

# node NUMBER CMD...: run a daemon on node1 or node2, with its own network and /dev/shm.
node() {
    ip netns add "node$1"
    ip link add "node$1" master eth0 up type veth peer name eth0 netns "node$1"
    ip -n "node$1" -batch - <<<$'link set lo up\nlink set eth0 up\n'"address add 10.78.0.$1/24 dev eth0"
    ip netns exec "node$1" unshare --uts --ipc \
        sh -c 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"' "node$1" "${@:2}" >&2
}

# await CMD...: for up to $patience seconds, or 30.
await() {
    local deadline=$((SECONDS + ${patience:-30}))
    until "$@" &>/dev/null; do ((SECONDS < deadline)) || die "gave up waiting for: $*"; sleep 0.1; done
}

# What is there, on all hosts: processes but this shell's own, and files in /dev/shm.
census() {
    local process
    for process in /proc/[0-9]*; do
        [[ ! -e $process/exe || $process == "/proc/$BASHPID" ]] ||
            printf '%s\n' "$process" "$process"/root/dev/shm/*
    done 2>/dev/null
}

# expect CODE TEXT CMD...: it and a new record have that code, it prints TEXT, and it leaves nothing.
expect() {
    local code=0 recorded before tries
    rm -rf "$RANKGUARD_STATE_DIR"/jobs/*
    before=$(census)
    timeout -k 10 60 "${@:3}" >output 2>&1 || code=$?
    recorded=$(grep -Pohs -m 1 '"exit_code": \K\w+' "$RANKGUARD_STATE_DIR"/jobs/*.json || :)
    [[ $code == "$1" && $recorded == "$1" ]] && grep -q "$2" output ||
        die "${*:3}: wanted $1 and '$2', got $code, and ${recorded:-nothing} on record"$'\n'"$(<output)"
    for tries in {1..50}; do # a scheduler's own helpers take a moment
        census >after
        grep -vxF "$before" after >left || return 0
        sleep 0.1
    done
    die "${*:3} left: $(<left)"$'\n'"$(ps -ef)"
}

# endings CMD...: CMD starts four ranks of one of the `ring` programs, which takes one more argument.
endings() {
    expect 0 '^sum 6$' "$@" clean
    expect 7 'rank 3 .*exited with 7' "$@" fail
    expect 137 'rank 3 .*SIGKILL' "$@" kill
}

# both_forms LAUNCHER...: the endings and a served job, in front of it and inside it.
# $submit goes before each line, and $inside holds options for the form inside.
both_forms() {
    local python rankguard
    python=$(command -v python) rankguard=$(command -v rankguard)
    endings ${submit:-} "$rankguard" --each "$@" "$python" "$work/ring.py"
    endings ${submit:-} "$@" ${inside:-} "$rankguard" --each "$python" "$work/ring.py"
    expect 0 '^sum 6$' ${submit:-} "$rankguard" --serve "$@" "$python" "$work/task.py"
    expect 0 '^sum 6$' ${submit:-} "$@" ${inside:-} "$rankguard" --serve "$python" "$work/task.py"
}

# library NAME: print the version that `doctor` gives to the library, which must have this name.
library() {
    rankguard doctor >output || die "$(<output)"
    grep -Po "library +$1 \K[0-9.]+" output || die "doctor does not name $1: $(<output)"
}

row() { echo "| $1 | $2 | $3 |"; }
