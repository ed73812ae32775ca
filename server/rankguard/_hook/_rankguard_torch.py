"""Lets PyTorch's default store outlive rank 0, as it does in torchrun's agent.

PyTorch would serve the store from a thread of rank 0's. Here a keeper serves it: this file, run as
a process of its own. Rank 0 leaves when it likes, and its peers' collectives break as they should.

The keeper gives its port up just when that thread would have, so the job can bind it again. It goes
on serving the connections that it has, and serves rank 0's later stores too. Once rank 0 has left,
it exits after the last connection.
"""

import atexit
import contextlib
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout")
_CLOSED = "rankguard/closed"  # this key tells peers that a store has given up its port
_PAUSE = 0.2
_LONGEST = 1 << 18  # of the messages between rank 0 and its keeper

_keeper: "_Keeper | None" = None  # this process's, or one that a fork has inherited
_is_installed = False
_last_store: "Any" = None  # that a peer has joined
_has_left = False  # and whether the peer has destroyed that group


def install() -> None:
    global _is_installed
    _, _, role, _, size = os.environ["_RANKGUARD_JOB"].split()
    ours = os.environ.get("_RANKGUARD_RUN_ID") or os.environ["RANKGUARD_JOB_ID"]
    has_our_variables = os.environ.get("TORCHELASTIC_RUN_ID") == ours
    if role != "each" or size == "1" or not has_our_variables:
        return
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    kind = sys.modules["torch.distributed"].TCPStore
    construct, set_default_group = kind.__init__, c10d._update_default_pg

    def __init__(store: "Any", *args: "Any", **kwargs: "Any") -> None:
        options = dict(zip(_PARAMETERS, args), **kwargs)  # noqa: B905
        if kwargs.get("multi_tenant"):
            is_default = options.get("world_size") == int(size) and _is_in_init_process_group()
            if options.get("is_master"):
                if _is_kept(options, is_default):
                    args, kwargs = (), dict(options, is_master=False, world_size=None)
                elif is_default:  # PyTorch serves it, so peers must not wait for a keeper's word
                    construct(store, *args, **kwargs)
                    return store.set(_CLOSED, "")  # type: ignore[no-any-return]
            elif is_default:
                return _join(construct, store, options)
        return construct(store, *args, **kwargs)  # type: ignore[no-any-return]

    def _update_default_pg(group: "Any") -> None:
        global _has_left
        if group is None:
            _has_left = True
            _release()
        set_default_group(group)

    kind.__init__, c10d._update_default_pg = __init__, _update_default_pg
    atexit.register(_at_exit)
    _is_installed = True
    # After a restart, the keeper loads while the rest of PyTorch does. A standby picks its moment.
    is_the_rank = os.environ.get("_RANKGUARD_PARENT") == str(os.getppid())
    if is_the_rank and _is_restart() and "_RANKGUARD_WARM" not in os.environ:
        with contextlib.suppress(OSError):
            prepare()


def prepare() -> None:
    """Start the keeper ahead of time. It has no port until it is asked for a store."""
    if _is_installed and os.environ["RANK"] == "0":
        _own_keeper()


def _is_restart() -> bool:
    return os.environ.get("RANKGUARD_ATTEMPT", "1") != "1"


def _own_keeper() -> "_Keeper":
    global _keeper
    if not (_keeper and _keeper.owner == os.getpid()):
        _keeper = _Keeper()
    return _keeper


def _is_in_init_process_group() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return bool(frame)


def _is_kept(options: "dict[str, Any]", is_default: bool) -> bool:
    """Whether a keeper serves this store. Tenants of one port, such as RPC, share its server."""
    if is_default:
        _release()
        try:
            keeper = _own_keeper()
            keeper.open_store(options)
        except Exception:  # PyTorch serves it then, or says why it cannot
            _dismiss(b"leave")
            return False
        try:
            keeper.await_peers()
        except BaseException:
            _dismiss(b"leave")
            raise
    return bool(_keeper and _keeper.port == options.get("port"))


def _join(construct: "Any", store: "Any", options: "dict[str, Any]") -> None:
    """A peer that starts its next group before rank 0 has left the last must not join that."""
    global _last_store, _has_left
    last, _last_store = _last_store, None
    deadline, pause = time.monotonic() + options["timeout"].total_seconds(), 0.002
    try:
        while last and _has_left and not last.check([_CLOSED]) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.2, _PAUSE)
    except (AttributeError, RuntimeError):  # that store is gone
        pass
    if "_RANKGUARD_WARM" in os.environ or _is_restart() or last:
        _await_listener(options["host_name"], options["port"])
    construct(store, **options)
    _last_store, _has_left = store, False


def _await_listener(host: str, port: int) -> None:
    """PyTorch would try again only after half a second, which would delay every restart."""
    import socket

    for tries in range(40):
        try:
            socket.create_connection((host, port), 1).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.002 * 1.15**tries)
        except OSError:
            return


def _release() -> None:
    if _keeper and _keeper.owner == os.getpid() and _keeper.port is not None:
        _keeper.close_store()


def _dismiss(last_word: bytes) -> None:
    global _keeper
    keeper, _keeper = _keeper, None
    if keeper and keeper.owner == os.getpid():
        keeper.dismiss(last_word)


def _at_exit() -> None:
    global _last_store
    _last_store = None
    # A wrapper may handle the failure, and peers must not wait in the store for a rank that failed.
    if _keeper:
        has_failed = _keeper.port is not None and sys.modules["_rankguard_exits"].status()
        _dismiss(b"exit" if has_failed else b"leave")


class _Keeper:
    """Rank 0's end of the socket to a keeper."""

    def __init__(self) -> None:
        import pickle
        import socket
        import subprocess

        self.owner, self.port = os.getpid(), None  # it has a port only while it listens
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.settimeout(None)
        theirs.settimeout(None)
        # Not a fork, which would pin the rank's memory and its devices. -S skips every hook.
        argv = [sys.executable, "-S", globals()["__loader__"].path]
        path = [os.path.dirname(sys.modules["torch"].__path__[0]), *sys.path]
        try:
            with theirs:
                null = subprocess.DEVNULL
                subprocess.call(argv, stdin=theirs.fileno(), stdout=null, stderr=null)
            self._send(pickle.dumps(path))
        except BaseException:
            self._line.close()
            raise

    def open_store(self, options: "dict[str, Any]") -> None:
        import pickle

        self._send(pickle.dumps(options))
        if self._line.recv(_LONGEST) != b"listening":
            raise EOFError
        self.port = options["port"]

    def await_peers(self) -> None:
        answer = self._line.recv(_LONGEST).decode(errors="replace")
        if answer != "joined":
            error = getattr(sys.modules["torch.distributed"], "DistStoreError", RuntimeError)
            raise error(answer or "the process that serves the store has died")

    def close_store(self) -> None:
        """Returns once the port is free."""
        self.port = None
        try:
            self._send(b"close")
            self._line.recv(_LONGEST)
        except OSError:
            pass

    def dismiss(self, last_word: bytes) -> None:
        """So does this."""
        try:
            with self._line:
                self._send(last_word)
                while self._line.recv(_LONGEST):
                    pass
        except OSError:
            pass

    def _send(self, data: bytes) -> None:
        self._line.send(data, sys.modules["socket"].MSG_NOSIGNAL)


# The keeper


def _main() -> None:
    import pickle
    import signal

    import _rankguard_imports  # type: ignore[import-not-found]

    # Slurm may signal every process, and ranks need their store while they save.
    signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGRTMIN - 2))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or it would pass for a program that saves
    if os.fork():  # the supervisor adopts it, so the program has no child that it did not start
        os._exit(0)
    sys.path[:] = pickle.loads(os.read(0, _LONGEST))

    def serve(native: "Any") -> None:
        try:
            sys.modules["torch.distributed"] = type(sys)("torch.distributed")
            native._c10d_init()
            _serve(native._distributed_c10d.TCPStore)
        finally:
            os._exit(0)

    _rankguard_imports.after("torch._C", serve)  # the rest of the import takes four times as long
    __import__("torch")


def _serve(kind: "Any") -> None:
    import pickle
    import signal

    stores = _Stores(kind)
    while True:
        try:
            word = os.read(0, _LONGEST)  # none if rank 0 left without its exit handlers
        except OSError:
            word = b""
        if word not in (b"close", b"leave", b"exit", b""):
            stores.open(pickle.loads(word))
            continue
        stores.close()
        if word != b"close":
            break
        os.write(0, b"closed")
    os.close(0)
    pause = 0.002  # peers mostly leave with rank 0, and the job's end waits for us
    while word != b"exit" and stores.have_clients():
        term = signal.sigtimedwait([signal.SIGTERM], pause)
        pause = min(pause * 1.2, _PAUSE)
        if term and str(term.si_pid) == os.environ.get("_RANKGUARD_AGENT"):
            break


class _Stores:
    """One at most listens. Each has both ends of a connection to itself, beside its clients'."""

    def __init__(self, kind: "Any") -> None:
        self._kind = kind
        self._open: Any = None
        self._closed: list[tuple[Any, set[int]]] = []  # each with the inodes of its sockets
        self._silent, _ = os.pipe()

    def open(self, options: "dict[str, Any]") -> None:
        """PyTorch makes a store and waits for the peers in one call, so that call gets a thread."""
        import threading

        def make() -> None:
            try:  # a tenant would share the server of the last store on this port
                self._open = self._kind(**dict(options, multi_tenant=False))
                answer = b"joined"
            except Exception as error:
                answer = str(error).encode()
            has_ended.set()
            has_answered.wait()
            os.write(0, answer)

        self._closed = self._in_use()
        has_ended, has_answered = threading.Event(), threading.Event()
        threading.Thread(target=make).start()
        while not (_listeners() or has_ended.wait(0.001)):
            pass
        os.write(0, b"listening" if _listeners() else b"failed")
        has_answered.set()

    def close(self) -> None:
        """The server has no call for this, so its socket is swapped for a pipe that is silent."""
        for fd in _listeners():
            os.dup2(self._silent, fd)
        store, self._open = self._open, None
        if store:
            store.num_keys()  # a server that is asleep in poll() holds on to the old socket
            store.set(_CLOSED, "")
            earlier = (inodes for _, inodes in self._closed)
            self._closed.append((store, {*_sockets().values()}.difference(*earlier)))

    def have_clients(self) -> bool:
        return bool(self._in_use())

    def _in_use(self) -> "list[tuple[Any, set[int]]]":
        now = {*_sockets().values()}
        return [(store, inodes) for store, inodes in self._closed if len(inodes & now) > 2]


def _listeners() -> "list[int]":
    import socket

    found = []
    for fd in _sockets():
        try:
            with socket.socket(fileno=os.dup(fd)) as sock:
                if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.append(fd)
        except OSError:  # a peer has just left
            pass
    return found


def _sockets() -> "dict[int, int]":
    """The inode of each, by descriptor. The socket to rank 0 is left out."""
    import stat

    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            status = os.fstat(fd)
            if fd and stat.S_ISSOCK(status.st_mode):
                found[fd] = status.st_ino
        except OSError:
            pass
    return found


if __name__ == "__main__":
    _main()
