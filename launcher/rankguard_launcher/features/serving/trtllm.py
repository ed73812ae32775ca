"""What TensorRT-LLM's servers expect of trtllm-llmapi-launch."""

import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable

from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites.placement import Place

LEADER = ["python3", "-m", "tensorrt_llm.llmapi.mgmn_leader_node"]
FOLLOWER = ["python3", "-m", "tensorrt_llm.llmapi.mgmn_worker_node"]
_ADDRESS, _KEY = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR", "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY"
_WORKSPACE = "FLASHINFER_WORKSPACE_BASE"
_temporary: list[str] = []


def variables(
    environ: dict[str, str], place: Place, settings: Settings, warn: Callable[[str], object]
) -> dict[str, str]:
    """The variables to add. An inherited key is taken out of `environ`."""
    environ.pop(_KEY, None)
    added = {
        "TLLM_SPAWN_PROXY_PROCESS": "1",
        "tllm_mpi_size": str(place.size),
        "TLLM_MGMN_SHUTDOWN_GRACE_SECONDS": f"{settings.shutdown_grace:g}",
    }
    if place.rank == 0:
        added[_KEY] = os.urandom(32).hex()
        if not environ.get(_ADDRESS):
            added[_ADDRESS] = f"ipc://@rankguard-{os.urandom(12).hex()}"
    return added | _workspace_variables(environ, place, warn)


def remove_temporary_workspace() -> None:
    """Once the rank's processes are gone."""
    while _temporary:
        shutil.rmtree(_temporary.pop(), ignore_errors=True)


def _workspace_variables(
    environ: dict[str, str], place: Place, warn: Callable[[str], object]
) -> dict[str, str]:
    """Ranks that compile FlashInfer's kernels in one folder overwrite each other's sources."""
    cache = environ.get("TRTLLM_CACHE_DIR")
    root = os.path.join(os.path.expanduser(cache or "~/.cache/tensorrt_llm"), "flashinfer")
    if (environ.get(_WORKSPACE) or root) != root:  # importing TensorRT-LLM sets it to the root
        return {}
    if environ.get("TRTLLM_FLASHINFER_WORKSPACE_PER_PROCESS") == "0":
        return {_WORKSPACE: root} if cache else {}
    try:
        if root.startswith("~") or (environ.get("HOME") == "" and (cache or "~").startswith("~")):
            raise FileNotFoundError(0, "this user has no home")
        folder = _lock_workspace(os.path.abspath(root), place)
    except OSError as error:  # read-only, full, or a file system without locks
        problem = f"FlashInfer's kernels cannot be kept in {cache or '~/.cache'} ({error.strerror})"
        warn(f"{problem}, so each run compiles them anew. Set TRTLLM_CACHE_DIR to another folder.")
        folder = tempfile.mkdtemp(prefix=f"trtllm-flashinfer-rank-{place.rank}-")
        _temporary.append(folder)
    return {_WORKSPACE: folder, "TRTLLM_FLASHINFER_WORKSPACE_MANAGED": "1"}


def _lock_workspace(root: str, place: Place) -> str:
    """The first of this rank's folders that no other job holds. The lock lasts while we live."""
    for slot in itertools.count(place.rank, place.size):
        folder = os.path.join(root, f"rank-{slot}")
        os.makedirs(folder, exist_ok=True)
        lock = os.open(os.path.join(folder, ".lock"), os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(lock)
    return folder
