"""Lets submitit export torchrun's variables, which it refuses to do if it finds ours."""

import os
import sys


def install() -> None:
    if os.environ.get("TORCHELASTIC_RUN_ID") != os.environ["RANKGUARD_JOB_ID"]:
        return
    export = sys.modules["submitit.helpers"].TorchDistributedEnvironment.export
    names = export.__code__.co_varnames[: export.__code__.co_argcount]
    defaults = list(export.__defaults__)
    defaults[names.index("overwrite") - len(names)] = True
    export.__defaults__ = tuple(defaults)
