"""What TensorRT-LLM's servers expect of trtllm-llmapi-launch."""

import fcntl
import itertools
import os

from rankguard_launcher.schedulers.placement import Place
from rankguard_launcher.settings import Settings

LEADER = ["python3", "-m", "tensorrt_llm.llmapi.mgmn_leader_node"]
FOLLOWER = ["python3", "-m", "tensorrt_llm.llmapi.mgmn_worker_node"]
_ADDRESS, _KEY = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR", "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY"


def variables(environ: dict[str, str], place: Place, settings: Settings) -> dict[str, str]:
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
    isolate = environ.get("TRTLLM_FLASHINFER_WORKSPACE_PER_PROCESS") != "0"
    if isolate and not environ.get("FLASHINFER_WORKSPACE_BASE"):
        added["FLASHINFER_WORKSPACE_BASE"] = _lock_workspace(place)
        added["TRTLLM_FLASHINFER_WORKSPACE_MANAGED"] = "1"
    return added


def _lock_workspace(place: Place) -> str:
    """The first of this rank's folders that no other job holds. The lock lasts while we live."""
    root = os.path.expanduser("~/.cache/tensorrt_llm/flashinfer")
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
