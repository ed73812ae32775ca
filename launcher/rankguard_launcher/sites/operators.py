"""What a launcher or a Kubernetes operator says of a job that has one command on each host."""

from collections.abc import Mapping

from rankguard_launcher.sites.placement import Place


def offers(environ: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Kubeflow's settings for torchrun, by our names: the source of each, and its text."""
    names = {"nnodes": "PET_NNODES", "node_rank": "PET_NODE_RANK"}
    names |= {"rdzv_endpoint": "PET_RDZV_ENDPOINT", "rdzv_id": "PET_RDZV_ID"}
    found = {ours: (name, environ[name]) for ours, name in names.items() if environ.get(name)}
    if address := environ.get("PET_MASTER_ADDR"):
        endpoint = f"{address}:{environ.get('PET_MASTER_PORT') or 29500}"
        found.setdefault("rdzv_endpoint", ("PET_MASTER_ADDR", endpoint))
    return found


def number(place: Place, most: int, environ: Mapping[str, str]) -> int | None:
    """This host's, if the user gave none. An Indexed Job sets the variable, and so a JobSet."""
    if place.size == most:
        return place.rank
    index = environ.get("JOB_COMPLETION_INDEX", "")
    return int(index) if index.isdecimal() and int(index) < most else None
