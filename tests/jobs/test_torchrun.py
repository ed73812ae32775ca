"""rankguard-torchrun, beside torchrun itself."""

import json
import os
import re

import pytest

from harness import ROOT, free_port
from rankguard_launcher.commands.torchrun import FLAGS, _split
from rankguard_launcher.features.binding import cpus as binding

VIEW = """
    with open("/proc/self/cmdline") as file: words = file.read().split("\\0")
    with open(f"{os.environ['WHO']}.{os.environ['RANK']}", "w") as file:
        __import__("json").dump([words, dict(os.environ)], file)
    os.write(1, f"out {os.environ['RANK']}\\n".encode()), os.write(2, b"err\\n")
    """
OURS = r"_?RANKGUARD_.*|PYTHONPATH|WHO|TEST_JOB_MARK|TORCHELASTIC_(USE_AGENT_STORE|ERROR_FILE)|_"


def view(box, who, rank, chosen):
    """Without what each makes up anew, and what importing torch leaves in torchrun's own."""
    words, environ = json.loads((box.dir / f"{who}.{rank}").read_text())
    names = (n for n in environ if not re.fullmatch(f"{OURS}|KMP_.*|TORCHINDUCTOR_.*", n))
    return words, {name: name in chosen or environ[name] for name in names}


def logs(folder):
    return {
        str(f.relative_to(r)): f.read_text() for r in folder.iterdir() for f in r.rglob("*.log")
    }


@pytest.mark.parametrize(
    ("line", "env", "chosen"),
    [
        ("--nproc_per_node=2 view.py -m ${local_rank} $$ --nnodes", {}, "ADDR PORT RUN_ID"),
        (
            "--nproc-per 2 --master-port PORT --role w --virtual_local_rank --log-dir WHO -r 0:2"
            " -t 0:1,1:1 --local-ranks-filter 0 --duplicate-stdout-filters x,out -m view",
            {"CUDA_VISIBLE_DEVICES": "5,3", "PET_MAX_RESTARTS": "2", "OMP_NUM_THREADS": "3"},
            "",
        ),
        (
            "--rdzv-backend c10d --rdzv-endpoint localhost:PORT --rdzv_id 7 python view.py",
            {"PET_NO_PYTHON": "1", "PET_NPROC_PER_NODE": "cpu", "PET_LOCAL_ADDR": "localhost"},
            "PORT",
        ),
    ],
)
@pytest.mark.torch
@pytest.mark.recent_torch
def test_ranks_get_torchruns_arguments_variables_and_logs(box, line, env, chosen):
    box.write(VIEW, "view.py")
    chosen = [("TORCHELASTIC_" if "_" in end else "MASTER_") + end for end in chosen.split()]
    line, outputs = line.replace("PORT", str(free_port())), []
    for who, program in ("ours", "rankguard-torchrun"), ("theirs", "torchrun"):
        job = box.call(program, *line.replace("WHO", who).split(), env=env | {"WHO": who})
        assert job.code == 0, job.err
        outputs.append(sorted(job.out.split()))
        assert who == "theirs" or not list((box.dir / "tmp").iterdir())
    assert outputs[0] == outputs[1]
    size = len(list(box.dir.glob("theirs.*")))
    assert len(list(box.dir.glob("ours.*"))) == size > 0
    for rank in range(size):
        assert view(box, "ours", rank, chosen) == view(box, "theirs", rank, chosen)
    assert "WHO" not in line or logs(box.dir / "ours") == logs(box.dir / "theirs") != {}


@pytest.mark.torch
def test_every_flag_of_torchruns_is_known_and_in_the_manual(box):
    from torch.distributed.run import get_args_parser

    theirs = {word for action in get_args_parser()._actions for word in action.option_strings}
    ours = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", box.call("rankguard-torchrun", "-h").out))
    assert theirs <= ours
    assert [
        name for name in FLAGS if f"`--{name}" not in (ROOT / "docs/torchrun.md").read_text()
    ] == []


@pytest.mark.torch
def test_error_files_and_a_store_that_outlives_rank_0(box):
    source = """
        import torch.distributed as dist
        from torch.distributed.elastic.multiprocessing.errors import record
        dist.init_process_group("gloo"); dist.barrier()
        store, first = dist.distributed_c10d._get_default_store(), [os.getpid()]
        dist.broadcast_object_list(first)
        while me() and os.path.exists(f"/proc/{first[0]}"): time.sleep(0.05)
        if me(): store.set("a", "still here"); record(lambda: {}[store.get("a")])()
        """
    argv = "--standalone", "--nproc-per-node=2", "--log-dir=logs", "--run-path", box.write(source)
    job = box.call("rankguard-torchrun", *argv, env={"TORCHELASTIC_ERROR_FILE": "whole.json"})
    job.expect(1, "task-failed", rank=1)
    for path in (next(box.dir.glob("logs/*/attempt_0/1/error.json")), box.dir / "whole.json"):
        assert "KeyError: b'still here'" in json.loads(path.read_text())["message"]["message"]


@pytest.mark.parametrize(("flags", "attempts"), [([], 3), (["--max-restarts", "0"], 1)])
def test_torchruns_flag_beats_our_variable_even_at_its_default(box, flags, attempts):
    argv = "rankguard-torchrun", *flags, "--no-python", "false"
    job = box.call(*argv, env={"RANKGUARD_MAX_RESTARTS": "2"}).expect(1, "task-failed")
    assert len(job.record["attempts"]) == attempts


@pytest.mark.parametrize(
    "flag",
    [
        *("--rdzv-backend etcd", "--logs-specs mine", "--event-log-handler console", "--tee 4"),
        *("--rdzv-conf protocol=https", "--nproc-per-node xpu", "--nnodes 3:2", "--novel=1"),
        *("--local-ranks-filter a", "--numa-binding any", "--shutdown-timeout soon", "-m"),
    ],
)
def test_what_has_no_meaning_here_is_refused_by_name(box, flag):
    job = box.call("rankguard-torchrun", *flag.split(), "--no-python", "touch", "ran")
    assert job.code == 2 and flag.split()[0] in job.err and not box.has("ran")


@pytest.mark.parametrize(
    "line",
    ["rankguard -n 2 --each --bind core python", "--nproc-per-node 2 --numa-binding exclusive"],
)
def test_bound_ranks_share_the_processors_out(box, line):
    argv = line.split() if "--bind" in line else ["rankguard-torchrun", *line.split()]
    box.call(*argv, box.write("log(sorted(os.sched_getaffinity(0)))")).expect(0)
    first, second = (set(json.loads((box.dir / f"log{n}").read_text())) for n in (0, 1))
    allowed = frozenset(os.sched_getaffinity(0))
    assert [first, second] == [binding.choose("core", n, 2, allowed, []) for n in (0, 1)]


def test_binding_on_a_machine_of_two_sockets_and_four_nodes(tmp_path, monkeypatch):
    def put(path, first, count):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        last = first + count - 1  # and each core has a second thread, 16 further on
        (tmp_path / path).write_text(f"{first}-{last},{first + 16}-{last + 16}\n")

    for cpu in range(32):
        core, home = cpu % 16, f"devices/system/cpu/cpu{cpu}"
        put(f"{home}/topology/thread_siblings_list", core, 1)
        put(f"{home}/topology/core_siblings_list", core // 8 * 8, 8)
        put(f"{home}/cache/index3/shared_cpu_list", core // 2 * 2, 2)
        put(f"devices/system/node/node{core // 4}/cpulist", core // 4 * 4, 4)
    put("bus/pci/devices/a/local_cpulist", 12, 4)
    monkeypatch.setattr(binding, "_SYS", str(tmp_path))

    def cores(mode, ranks, gpus=(), allowed=range(32)):
        sets = [binding.choose(mode, n, ranks, frozenset(allowed), gpus) for n in range(ranks)]
        assert len(allowed) < 32 or all({cpu ^ 16 for cpu in cpus} == cpus for cpus in sets)
        return [sorted(cpu for cpu in cpus if cpu < 16) for cpus in sets]

    assert cores("numa", 2) == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert cores("core", 2) == [list(range(8)), list(range(8, 16))]
    assert cores("core", 2, "aa") == cores("core-complex", 2, "aa") == [[12, 13], [14, 15]]
    assert cores("socket", 1, "a") == [list(range(8, 16))]
    assert cores("core", 3, "aaa", [1, 2]) == [[1], [1], [2]]


def test_everything_after_the_script_belongs_to_the_script(box):
    words = ["--r=16", "--n", "3", "-h", "--standalone", "--", "-m", ""]
    script = box.write("print(sys.argv[1:])")
    assert box.call("rankguard-torchrun", "--standalone", script, *words).out == f"{words}\n"


@pytest.mark.parametrize(
    "ours",
    ["x", "--standal x", "--no_python -- x", "--nproc-per 2 --role=w x", "-mr 3 -t3 x", "-m x"],
)
def test_the_script_is_found_behind_any_form_of_flag(ours):
    assert _split([*ours.split(), "--r=16", "y"]) == (ours.split(), ["--r=16", "y"])
