"""Lets PyTorch's default store outlive rank 0, as it does in torchrun's agent.

PyTorch would serve the store from a thread of rank 0's. Here a keeper serves it: this file, run as
a process of its own. Rank 0 leaves when it likes, and its peers' collectives break as they should.

The keeper gives its port up just when that thread would have, so the job can bind it again. It then
serves the connections that it has, and exits after the last.
"""

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout")
_NAME = "rankguard/keeper"  # the key by which a peer tells one keeper from the next
_PAUSE = 0.2

_keeper: "_Keeper | None" = None  # the one that listens for this process
_spare: "Any" = None  # a standby's line to a keeper that has loaded PyTorch already
_is_installed = False
_joined = _left = b""  # the keeper of a peer's group, and of the one that it last destroyed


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
            elif is_default:
                return _join(construct, store, options)
        return construct(store, *args, **kwargs)  # type: ignore[no-any-return]

    def _update_default_pg(group: "Any") -> None:
        global _left
        if group is None:
            _left = _joined
            _release()
        set_default_group(group)

    kind.__init__, c10d._update_default_pg = __init__, _update_default_pg
    atexit.register(_at_exit)
    _is_installed = True


def prepare() -> None:
    """In a standby. The keeper has no port until it is asked for a store."""
    global _spare
    if _is_installed and os.environ["RANK"] == "0" and not _spare:
        _spare = _start_keeper()


def _is_in_init_process_group() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return bool(frame)


def _is_kept(options: "dict[str, Any]", is_default: bool) -> bool:
    """Whether a keeper serves this store. Tenants of one port, such as RPC, share its server."""
    global _keeper
    if is_default:
        _release()
        try:
            _keeper = _Keeper(options)
        except Exception:  # PyTorch serves it then, or says why it cannot
            return False
        try:
            _keeper.await_peers()
        except BaseException:
            _release()
            raise
    return bool(_keeper and _keeper.port == options.get("port"))


def _join(construct: "Any", store: "Any", options: "dict[str, Any]") -> None:
    """A peer that starts its next group before rank 0 has left the last must not join that."""
    global _joined

    def keeper_of(client: "Any") -> bytes:
        try:
            return bytes(client.get(_NAME)) if client.check([_NAME]) else b""
        except (AttributeError, RuntimeError):
            return b""

    deadline = time.monotonic() + options["timeout"].total_seconds()
    while _left and time.monotonic() < deadline:
        if keeper_of(type(store)(**dict(options, world_size=None))) != _left:
            break
        time.sleep(_PAUSE)
    if "_RANKGUARD_WARM" in os.environ:
        _await_listener(options["host_name"], options["port"])
    construct(store, **options)
    _joined = keeper_of(store)


def _await_listener(host: str, port: int) -> None:
    """PyTorch would try again only after half a second, which is most of a warm restart."""
    import socket

    for tries in range(40):
        try:
            socket.create_connection((host, port), 1).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.002 * 1.15**tries)
        except OSError:
            return


def _release(last_word: bytes = b"release") -> None:
    global _keeper
    keeper, _keeper = _keeper, None
    if keeper and keeper.owner == os.getpid():
        keeper.dismiss(last_word)


def _at_exit() -> None:
    # A wrapper may handle the failure, and peers must not wait in the store for a rank that failed.
    if _keeper:
        _release(b"exit" if sys.modules["_rankguard_exits"].status() else b"release")


def _start_keeper() -> "Any":
    import pickle
    import socket
    import subprocess

    line, theirs = socket.socketpair()
    line.settimeout(None)
    # Not a fork, which would pin the rank's memory and its devices. -S skips every hook.
    argv = [sys.executable, "-S", globals()["__loader__"].path]
    path = [os.path.dirname(sys.modules["torch"].__path__[0]), *sys.path]
    try:
        with theirs:
            null = subprocess.DEVNULL
            subprocess.call(argv, stdin=theirs.fileno(), stdout=null, stderr=null)
        line.sendall(pickle.dumps(path), socket.MSG_NOSIGNAL)
    except BaseException:
        line.close()
        raise
    return line


class _Keeper:
    """Rank 0's end of the line to a keeper."""

    def __init__(self, options: "dict[str, Any]") -> None:
        import pickle
        import socket

        global _spare
        self.owner, self.port = os.getpid(), options["port"]
        self._line, _spare = _spare or _start_keeper(), None
        try:
            self._line.sendall(pickle.dumps(options), socket.MSG_NOSIGNAL)
            if not self._line.recv(1):
                raise EOFError
        except BaseException:
            self._line.close()
            raise

    def await_peers(self) -> None:
        answer = self._line.recv(4096).decode(errors="replace")
        if answer != "joined":
            error = getattr(sys.modules["torch.distributed"], "DistStoreError", RuntimeError)
            raise error(answer or "the process that serves the store has died")

    def dismiss(self, last_word: bytes) -> None:
        """Returns once the port is free."""
        import socket

        try:
            with self._line:
                self._line.sendall(last_word, socket.MSG_NOSIGNAL)
                while self._line.recv(4096):
                    pass
        except OSError:
            pass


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
    sys.path[:] = pickle.load(sys.stdin.buffer)

    def serve(native: "Any") -> None:
        try:
            sys.modules["torch.distributed"] = type(sys)("torch.distributed")
            native._c10d_init()
            _serve(native._distributed_c10d.TCPStore, pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    _rankguard_imports.after("torch._C", serve)  # the rest of the import takes four times as long
    __import__("torch")


def _serve(kind: "Any", options: "dict[str, Any]") -> None:
    import signal
    import threading

    def await_peers() -> None:
        try:
            kind(**options)
            os.write(0, b"joined")
        except RuntimeError as error:
            os.write(0, str(error).encode())

    store = kind(**dict(options, world_size=None))
    store.set(_NAME, os.urandom(8).hex())
    os.write(0, b".")
    threading.Thread(target=await_peers).start()
    try:
        last_word = os.read(0, 64)  # none if rank 0 left without its exit handlers
    except OSError:
        last_word = b""
    _stop_listening()
    store.num_keys()  # a server that is asleep in poll() holds on to the old socket
    os.close(0)
    pause = 0.002  # peers mostly leave with rank 0, and the job's end waits for us
    while last_word != b"exit" and len(_sockets()) > 2:  # the two ends of our own connection
        term = signal.sigtimedwait([signal.SIGTERM], pause)
        pause = min(pause * 1.2, _PAUSE)
        if term and term.si_pid == os.getppid():
            break


def _stop_listening() -> None:
    """The server has no call for this, so its socket is swapped for a pipe that stays silent."""
    import socket

    silent, _ = os.pipe()
    for fd in _sockets():
        try:
            with socket.socket(fileno=os.dup(fd)) as sock:
                if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    os.dup2(silent, fd)
        except OSError:  # a peer has just left
            pass


def _sockets() -> "list[int]":
    import stat

    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                found.append(fd)
        except OSError:
            pass
    return found


if __name__ == "__main__":
    _main()
