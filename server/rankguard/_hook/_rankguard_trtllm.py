"""Tells the supervisor when a task of TensorRT-LLM's raises on this rank.

The server catches that exception and lives on. What ends the job later is only a consequence, such
as rank 0's MPI_Abort once the other ranks have waited too long.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    import contextlib
    import functools

    watch = sys.modules["_rankguard_watch"]
    server = sys.modules["tensorrt_llm.llmapi.mpi_session"].RemoteMpiCommSessionServer
    run_task = server.task_wrapper

    def tell(how: str, traceback: str) -> None:
        with contextlib.suppress(OSError):
            watch.report(["raised", how, traceback], hold=True)

    @functools.wraps(run_task)  # it is pickled by its name
    def task_wrapper(task: "Any", *arguments: "Any", **options: "Any") -> "Any":
        @functools.wraps(task, updated=())
        def watched(*arguments: "Any", **options: "Any") -> "Any":
            tell("", "")  # so an earlier exception was handled
            try:
                return task(*arguments, **options)
            except Exception as error:
                tell(*watch.describe(error))
                raise

        return run_task(watched, *arguments, **options)

    if watch.role == "server":
        server.task_wrapper = staticmethod(task_wrapper)
