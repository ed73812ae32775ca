"""A warm start equals a cold one over the imports of real libraries."""

import json
import textwrap

import pytest

import standbys
from harness import AS_TYPED

CHEAP = ["numpy", "yaml", "requests"]
OTHERS = """
    torch scipy.linalg pandas sklearn.linear_model matplotlib.pyplot pyarrow jax PIL.Image sympy
    transformers lightning accelerate wandb mlflow huggingface_hub tokenizers safetensors pydantic
    sqlalchemy aiohttp zmq psutil tqdm rich.console joblib networkx dask cryptography.x509 filelock
    """.split()  # noqa: SIM905
# These do more than load, and so are left to the rank.
UNFIT = {
    "joblib": "writes /dev/shm/sem.",
    "sklearn.linear_model": "writes /dev/shm/sem.",
    "wandb": "makes the folder",
    "mlflow": "starts a process",
}
BEFORE = """
    import logging, os, random, warnings
    os.environ.update(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2", MPLBACKEND="svg")
    logging.basicConfig(level=logging.INFO, format="%(name)s %(message)s")
    random.seed(1), warnings.simplefilter("default", ResourceWarning)
    """
AFTER = """
    import os
    IS_AHEAD = "TracerPid:\\t0" not in open("/proc/self/status").read()
    """
SCRIPT = """
import before, {library}, after
import atexit, json, logging, os, random, signal, sys, tempfile, threading, warnings
os.environ.update(OPENBLAS_NUM_THREADS="1", TZ="Asia/Tokyo")
logging.getLogger().setLevel(logging.WARNING), sys.path.append("elsewhere")
import decimal, sqlite3
{use}
loggers = logging.root.manager.loggerDict.items()
state = dict(
    modules=[name for name in sys.modules if not name.startswith("_rankguard")],
    variables={{n: v for n, v in os.environ.items() if not n.startswith({ours})}},
    signals=[getattr(h := signal.getsignal(n), "__name__", str(h)) for n in range(1, 32)],
    loggers={{n: [it.level, len(it.handlers)] for n, it in loggers if hasattr(it, "level")}},
    filters=list(map(str, warnings.filters)),
    random=random.random(),
    threads=[len(os.listdir("/proc/self/task")), threading.active_count()],
    descriptors=sorted(os.listdir("/proc/self/fd")),
    path=sys.path,
    finders=[getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
    handlers=atexit._ncallbacks() - ("_rankguard_hurry" in sys.modules),
    streams=[(type(s).__name__, s.line_buffering, s.isatty()) for s in (sys.stdout, sys.stderr)],
    hooks=[sys.gettrace(), sys.getprofile(), sys.excepthook.__name__, __import__.__name__],
    process=[os.umask(0o22), os.getcwd(), sorted(os.sched_getaffinity(0)), tempfile.gettempdir()],
)
with open("state.json", "w") as file: json.dump([after.IS_AHEAD, state], file)
"""
OURS = ("RANKGUARD_", "_RANKGUARD_", "TORCHELASTIC_", "MASTER_PORT", "TEST_JOB", "PMI", "HYD")
FIRST_STEP = """
import torch
torch.manual_seed(0), random.seed(2), torch.optim.SGD([torch.ones(1)]).step()
print(torch.rand(1), torch._dynamo.config.suppress_errors)
"""


def compare(box, library, use=""):
    """Returns the warm job, whether it loaded the library ahead, and both states."""
    standbys.install(box, before=BEFORE, after=AFTER)
    source = SCRIPT.format(library=library, use=textwrap.dedent(use), ours=OURS)
    env = {"HOME": str(box.dir / "home"), "PYTHONHASHSEED": "0"}
    job = standbys.start(box, source + "FAIL_ONCE", env=env)
    standbys.waiting(job)
    (box.dir / "checkpoint").touch()
    job.why = standbys.cold_because(standbys.restart(job))
    is_ahead, warm = json.loads((box.dir / "state.json").read_text())
    left = sorted(box.dir.glob("tmp/*"))

    (box.dir / "job.py").write_text(source)
    env |= AS_TYPED | {"PYTHONPATH": str(box.dir / "site-packages")}
    cold = box.run(None, n=1, command=["python", "job.py"], env=env).expect(0)
    assert job.out == cold.out * 2 and job.err.endswith(cold.err)
    assert left == sorted(box.dir.glob("tmp/*"))
    return job, is_ahead, warm, json.loads((box.dir / "state.json").read_text())[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "library", CHEAP + [pytest.param(name, marks=pytest.mark.repeat) for name in OTHERS]
)
def test_the_program_finds_what_a_cold_start_gives(box, library):
    job, is_ahead, warm, cold = compare(box, library)
    assert warm == cold
    if library in UNFIT:
        assert UNFIT[library] in job.why and not is_ahead
    else:
        assert (job.why, is_ahead) == (None, True)


@pytest.mark.torch
@pytest.mark.recent_torch
@pytest.mark.long
def test_so_it_does_with_pytorchs_lazy_modules(box):
    job, is_ahead, warm, cold = compare(box, "torch", FIRST_STEP)
    for state in (warm, cold):
        state["modules"].sort()
    assert (job.why, is_ahead) == (None, True) and warm == cold


LAZY = (
    "import os, after\nVALUE = os.environ.get('TORCH_MODE'), os.environ.get('OTHER'), os.getcwd()"
)


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("os.environ['UNREAD'] = 'set'", None),
        ("os.environ['OTHER'] = 'set'", "reads OTHER, which the program sets first"),
        ("if os.path.exists('go'): os.environ['TORCH_MODE'] = 'set'", "may set first"),
        ("os.chdir('tmp')", "reads the working folder"),
    ],
)
def test_lazy_modules_are_not_loaded_ahead_of_a_statement_that_they_depend_on(box, statement, why):
    (box.dir / "site-packages/torch").mkdir(parents=True)
    standbys.install(box, **{"torch/__init__": "", "torch/_dynamo": LAZY, "after": AFTER})
    source = f"""
        import os, torch
        home = os.getcwd()
        {statement}
        import torch._dynamo as lazy
        assert lazy.VALUE == (*map(os.environ.get, ("TORCH_" "MODE", "OTHER")), os.getcwd())
        os.chdir(home)
        FAIL_ONCE
        print(lazy.after.IS_AHEAD)
        """
    job = standbys.run(box, source)
    assert job.out == f"{not why}\n"
    assert why in standbys.cold_because(job) if why else not standbys.cold_because(job)
