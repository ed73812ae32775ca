"""PyTorch and the frameworks on it behave as they do under the launcher that we replace."""

import signal
import socket

import psutil
import pytest

import recipes
from harness import FORMS, LONG, ROOT, mpirun, until, without_gloos_lines

TORCH = """
        import json, socket, psutil, torch, torch.distributed as dist
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        def total():
            dist.barrier()  # no tensor: Gloo aborts if its thread drops one as Python exits
            return dist.get_world_size()
        def outlive(name):
            await_file(name)
            while psutil.pid_exists(json.load(open(name))["pid"]): time.sleep(0.01)
        """
LIGHTNING = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
            def training_step(self, batch): return self.layer(batch).sum()
        def trainer(**options):
            quiet = dict(logger=False, enable_model_summary=False, enable_progress_bar=False)
            return lightning.Trainer(accelerator="cpu", strategy="ddp", **quiet, **options)
        data = torch.utils.data.DataLoader(torch.ones(4, 1))
        """


@pytest.mark.parametrize("leave", ["pass", "dist.destroy_process_group()", "os._exit(0)"])
@pytest.mark.torch
def test_the_default_store_outlives_rank_0(box, leave):
    source = f"""{TORCH}
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        if me() == 0:
            assert not psutil.Process().children()
            store.set("word", "kept"), mark("leaving")
            del store
            {leave}
        else:
            outlive("leaving")
            dist.barrier(dist.new_group([1], use_local_synchronization=True))
            print(store.get("word").decode())
        """
    job = box.run(source, "--each", *LONG).expect(0)
    assert (without_gloos_lines(job.out), job.err) == ("kept\n", "")


@pytest.mark.torch
def test_a_peer_in_a_collective_still_learns_that_rank_0_has_left(box):
    source = f"{TORCH}\n        dist.init_process_group('gloo'), total(), me() and total()"
    job = box.run(source, "--each", *LONG).expect(1, "task-failed", rank=0)
    assert "by peer" in job.record["later_causes"][0]["message"]


@pytest.mark.torch
def test_the_store_ends_with_a_rank_0_whose_failure_a_wrapper_handles(box):
    box.write(f"""{TORCH}
        dist.init_process_group("gloo"), total()
        if me() == 0: sys.exit(3)
        try: dist.distributed_c10d._get_default_store().get("never set")
        except dist.DistNetworkError: print("broken")
        """)
    command = ["sh", "-c", "python task.py || true"]
    job = box.run(None, "--each", *LONG, command=command).expect(0)
    assert without_gloos_lines(job.out) == "broken\n"


@pytest.mark.torch
@pytest.mark.long
def test_the_port_and_the_store_are_the_jobs_to_use_again(box):
    box.write(f"""{TORCH}
        dist.init_process_group("gloo")
        tenant = dist.TCPStore(*address, is_master=me() == 0, multi_tenant=True)
        tenant.set(f"from {{me()}}", "here"), tenant.wait(["from 0", "from 1"]), total()
        del tenant
        if me() == 0: await_file(f"ahead{{sys.argv[1]}}"), time.sleep(0.5)
        dist.destroy_process_group()
        if me() == 1: mark(f"ahead{{sys.argv[1]}}")

        dist.init_process_group("gloo"), log(total())
        if me() == 0:  # while rank 1 still has its connection
            dist.destroy_process_group()
            socket.create_server(address).close(), mark(f"bound{{sys.argv[1]}}")
        await_file(f"bound{{sys.argv[1]}}")
        """)
    command = ["sh", "-ec", "python task.py 1; python task.py 2"]
    box.run(None, "--each", *LONG, command=command).expect(0)
    assert (box.dir / "log0").read_text() == (box.dir / "log1").read_text() == "2\n2\n"


@pytest.mark.torch
@pytest.mark.long
def test_one_process_serves_every_store_of_groups_that_come_and_go(box):
    source = f"""{TORCH}
        kept = []
        for number in range(14):
            dist.init_process_group("gloo")
            store = dist.distributed_c10d._get_default_store()
            assert store.add(f"count{{me()}}", 1) == 1
            if number >= 4:
                kept.append(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))
            total(), dist.destroy_process_group()
        mark(f"done{{me()}}"), await_file("counted")
        """
    job = box.start(source, "--each", *LONG)
    box.marked("done0"), box.marked("done1")
    keepers = [each for each in job.survivors() if "_rankguard_torch" in each.cmdline()[-1]]
    (box.dir / "counted").touch()
    assert job.finish().expect(0).err == "" and len(keepers) == 1


@pytest.mark.torch
@pytest.mark.parametrize("makes_a_group", [True, False])
def test_after_a_restart_the_stores_process_starts_with_the_import(box, makes_a_group):
    source = f"""
        if os.environ["RANKGUARD_ATTEMPT"] == "1": sys.exit(1)
        {TORCH}
        mark(f"up{{me()}}"), await_file("counted")
        if {makes_a_group}: dist.init_process_group("gloo"), total(), dist.destroy_process_group()
        """
    job = box.start(source, "--each", "--max-restarts", "1", *LONG)
    box.marked("up0"), box.marked("up1")
    keepers = [each for each in job.survivors() if "_rankguard_torch" in each.cmdline()[-1]]
    (box.dir / "counted").touch()
    assert "left running" not in job.finish().expect(0).err and len(keepers) == 1


@pytest.mark.torch
def test_a_store_that_cannot_start_fails_with_pytorchs_own_words(box):
    source = f"""{TORCH}
        import datetime
        def attempt():
            try: dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2))
            except RuntimeError as error: print(type(error).__name__, error)
        if me() == 0:
            with socket.create_server(address): attempt()
            attempt()
        """
    taken, lonely = box.run(source, "--each", *LONG).expect(0).out.splitlines()
    from torch.distributed import TCPStore

    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(RuntimeError) as own:
        TCPStore(*server.getsockname(), 1, True)
    assert taken.startswith(own.typename) and "EADDRINUSE" in taken
    assert lonely.startswith("DistStoreError") and "1/2 clients joined" in lonely


@pytest.mark.torch
def test_the_store_survives_a_signal_to_every_process(box):
    source = f"""{TORCH}
        for signum in signal.SIGTERM, signal.SIGUSR1: signal.signal(signum, lambda *_: None)
        dist.init_process_group("gloo"), mark(f"up{{me()}}"), await_file("signalled")
        dist.barrier(dist.new_group()), log("saved")
        """
    job = box.start(source, "--each", *LONG)
    box.marked("up1")
    for process in psutil.Process(box.marked("up0")["parent"]).children():
        process.send_signal(signal.SIGUSR1), process.terminate()
    (box.dir / "signalled").touch()
    job.finish().expect(0)
    assert box.has("log0") and box.has("log1")


@pytest.mark.torch
def test_an_exit_handler_keeps_the_store_though_a_peer_has_failed(box):
    source = f"""{TORCH}
        import atexit
        def save():
            mark("saving"), outlive("peer"), time.sleep(2)
            log(dist.distributed_c10d._get_default_store().add("saved", 1))
        dist.init_process_group("gloo")
        if me() == 1: await_file("saving"), mark("peer"), os._exit(3)
        atexit.register(save)
        """
    box.run(source, "--each", "--term-grace", "0.1").expect(3, "task-failed", rank=1)
    assert (box.dir / "log0").read_text() == "1\n"


@pytest.mark.torch
@pytest.mark.long
def test_an_inner_torchrun_restarts_its_trainers(box):
    box.write(f"""{TORCH}
        assert os.environ["TORCHELASTIC_RUN_ID"] != os.environ["RANKGUARD_JOB_ID"]
        dist.init_process_group("gloo")
        restarts, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()
        if restarts == "0": hang() if rank == 0 else 1 / 0
        log((restarts, rank, total()))
        """)
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", "task.py"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or torchrun's restart meets stale keys
    box.run(None, "--each", form="alone", command=torchrun, env=env).expect(0)
    assert sorted((box.dir / "log0").read_text().splitlines()) == ["('1', 0, 2)", "('1', 1, 2)"]


@pytest.mark.parametrize(("form", "proctrack"), [("inside", "linuxproc"), ("front", "pgid")])
@pytest.mark.long
def test_lightning_saves_and_requeues_itself_under_srun(box, labs, form, proctrack):
    box.write(
        f"""{LIGHTNING}
        class Wait(lightning.Callback):
            def on_train_start(self, *_):
                log(os.environ["TORCHELASTIC_RUN_ID"]), mark(f"up{{me()}}"), hang()
        trainer(num_nodes=2, callbacks=Wait()).fit(Model(), data)
        """,
        "train.py",
    )
    script = recipes.documented("Lightning's own requeue", "bash")
    if form == "inside":
        script = script.replace("exec rankguard --each srun", "srun rankguard --each")
    lab = labs(proctrack, nodes=2)
    job, number = lab.submit(box, script)
    box.marked("up0"), box.marked("up1")
    lab.do("run", "scancel", "--signal=USR1", number)  # to the steps, as --signal sends it
    until(lambda: lab.field(number, "Restarts") == "1", "the requeue")
    lab.do("run", "scancel", number)
    job.finish(linger=60)
    assert [path.name for path in box.dir.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert (box.dir / "log1").read_text() == box.records()[0]["id"] + "\n"


@pytest.mark.parametrize("form", ["local", "alone"])
@pytest.mark.torch
@pytest.mark.long
def test_lightning_starts_ranks_of_its_own_only_where_we_started_one(box, form):
    source = f"""{LIGHTNING}
        (fit := trainer(devices=2, max_steps=1)).fit(Model(), data)
        os.write(1, f"{{fit.global_rank}}/{{fit.world_size}} ".encode()), fit.strategy.barrier()
        """
    assert sorted(box.run(source, "--each", form=form).expect(0).out.split()) == ["0/2", "1/2"]


def test_what_frameworks_read_of_slurm_is_as_without_us(box, labs):
    source = """
        import submitit
        submitit.helpers.TorchDistributedEnvironment().export()
        log(os.environ["RANK"] + "/" + os.environ["WORLD_SIZE"])
        """
    lab = labs(nodes=2)
    env = {"SUBMITIT_EXECUTOR": "slurm"}
    lab.start(box, source, "--each", srun=["-N2"], env=env).finish().expect(0)
    assert (box.dir / "log1").read_text() == "1/2\n"
    task = lab.start(box, "print(os.environ['SLURM_PROCID'])", srun=["-n1"])
    assert task.finish().expect(0).out == "0\n"


@pytest.mark.parametrize("form", FORMS)
def test_a_ranks_place_is_always_the_true_one_and_the_users_settings_stay(box, form):
    def seen(**env):
        script = 'echo $RANK $WORLD_SIZE $LOCAL_RANK "${TORCH_NCCL_ASYNC_ERROR_HANDLING-unset}"'
        job = box.run(None, "--each", form=form, command=["sh", "-c", script], env=env)
        return max(job.expect(0).out.splitlines())

    own = seen(WORLD_SIZE="16", LOCAL_RANK="0", NCCL_ASYNC_ERROR_HANDLING="0")
    assert own == "1 2 1 unset"
    assert seen(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0") == "1 2 1 1"


@pytest.mark.parametrize("value", [None, "", ":", "a::b", "a:"])
def test_the_module_path_is_as_without_us(box, value):
    (box.dir / "folder").mkdir()
    (box.dir / "folder/path.py").write_text("import sys; print(sys.path)")
    env = ["env", "-u", "PYTHONPATH", *([] if value is None else [f"PYTHONPATH={value}"])]
    bare = box.call(*env, "python", "folder/path.py")
    assert box.call(*env, "rankguard", "--each", "python", "folder/path.py").out == bare.out != ""


def test_a_rank_gets_no_variable_but_the_manuals_and_loses_none(mpi):
    def names(*argv):
        return set(mpi.call(*argv, "python", "-Sc", "import os; print(*os.environ)").out.split())

    launcher = [*mpirun(mpi.build), "-n", "1"]
    bare = names(*launcher)
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for argv in ([*launcher, "rankguard", "--each"], ["rankguard", "--each", *launcher]):
        ours = names(*argv)
        added = {name for name in ours - bare if not name.startswith("_RANKGUARD_")}
        assert bare < ours and not [name for name in added if f"`{name}" not in manual]
