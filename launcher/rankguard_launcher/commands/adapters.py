"""Whether the start-up hook's adapters fit the libraries that are installed, for `doctor`.

To import those libraries would take many seconds. So we look in their sources for the private
names that each adapter relies on. A job tries the adapters themselves: see its record.
"""

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

# For each package: what is lost without its adapter, and the names that it needs in each file.
_ADAPTERS = {
    "torch": (
        "its collectives are not watched, and its store ends with rank 0",
        {
            "torch/distributed/distributed_c10d.py": "_update_default_pg _world pg_map",
            "torch/distributed/rendezvous.py": "TCPStore multi_tenant",
        },
    ),
    **{
        package: (
            "it may take a Slurm job with --each for torchrun's",
            {
                f"{folder}/trainer/connectors/accelerator_connector.py": "_AcceleratorConnector "
                "_choose_and_init_cluster_environment _cluster_environment_flag _parallel_devices"
            },
        )
        for package, folder in (
            ("lightning", "lightning/pytorch"),
            ("pytorch-lightning", "pytorch_lightning"),
        )
    },
    "mlflow": (
        "--mlflow does not end the program's own runs",
        {
            "mlflow/tracking/fluent.py": "start_run _get_experiment_id",
            "mlflow/tracking/client.py": "create_run log_param log_batch _tracking_client",
        },
    ),
    "wandb": ("--wandb does not end the program's runs", {"wandb/sdk/wandb_run.py": "_finish"}),
}


def examine() -> Iterator[tuple[str, str]]:
    """Each installed library with its version, and what does not fit, if anything."""
    for package, (loss, files) in _ADAPTERS.items():
        try:
            installed = metadata.distribution(package)
        except metadata.PackageNotFoundError:
            continue
        missing = []
        for file, names in files.items():
            try:
                words = set(
                    re.findall(rb"\w+", Path(str(installed.locate_file(file))).read_bytes())
                )
            except OSError:
                words = set()
            missing += [name for name in names.split() if name.encode() not in words]
        yield (
            f"{package} {installed.version}",
            f"it has no {missing[0]}, so {loss}" if missing else "",
        )
