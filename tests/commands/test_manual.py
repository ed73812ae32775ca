"""What a newcomer does: install it, and run what the manual shows."""

import re
import shlex
import socket
import subprocess
import sys

import pytest

import manual
from harness import AS_TYPED, ROOT, until
from manual import blocks

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.repeat)])
@pytest.mark.tools
def test_installed_outside_the_checkout_it_runs_the_readmes_commands(box, source):
    def run(*argv):
        subprocess.run(argv, check=True, cwd=box.dir)

    (install,) = blocks("README.md", "bash")
    assert shlex.split(install) == ["pip", "install", ".[mpich]"]
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        url = next(box.dir.glob("dist/*.whl")).as_uri()
    else:
        url = f"git+file://localhost{ROOT}"
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", f"rankguard[mpich] @ {url}")
    assert list(box.dir.glob("venv/lib/*/site-packages/rankguard/py.typed"))
    env = AS_TYPED | {"PATH": f"{box.dir}/venv/bin:/usr/bin:/bin"}
    codes = [manual.run(box, *step, env=env).code for step in manual.steps("README.md")]
    assert codes == [7, 0]
    assert box.call("rankguard", "report", "--html=page.html", env=env).code == 0  # it has its CSS


@pytest.mark.slow
def test_every_command_of_the_tutorial_prints_what_it_shows(box):
    (box.dir / "pi.py").write_text(blocks("docs/tutorial.md", "python")[0])
    *steps, (on_slurm, _) = manual.steps("docs/tutorial.md")
    assert on_slurm == "sbatch job.sh"  # which test_slurm.py runs
    codes = []
    for command, shown in steps:
        if command.endswith("&"):
            background = box.spawn(["sh", "-c", f"exec {command[:-1]}"], env=AS_TYPED)
            until(lambda: "line 12" in box.call("rankguard", "stacks").out)
            until(lambda: "ranks 0-1,3" in box.call("rankguard", "stacks").out)
        else:
            codes.append(manual.run(box, command, shown).code)
        if "stop" in command:
            background.finish().expect(143, "signal")
    assert codes == [0, 1, 0, 0, 0, 123, 0, 0, 0] and "Attempts" in box.read("report.html")


@pytest.mark.tools
@pytest.mark.long
def test_the_demo(box):
    (box.dir / "my files").mkdir()
    for number in range(5):
        (box.dir / f"my files/{number}.txt").write_text("the signal, the end")
    job = box.spawn([ROOT / "scripts/demo", "my files"], env=AS_TYPED | {"PYTHON": sys.executable})
    assert job.finish(patience=600).code == 0, job.err
    assert "'the': 10 by the ranks, 10 by one process" in job.out
    assert re.findall(r"^exit code (\d+)", job.out, re.M) == ["0", "1", "137", "123"]
    assert "rank 2 is outside MPI" in job.out and "line 12 in log" in job.out


@pytest.mark.parametrize("number", range(len(blocks("docs/api.md", "python"))))
def test_the_api_pages_examples(box, number):
    (box.dir / "example.py").write_text(blocks("docs/api.md", "python")[number])
    box.run("", n=4, command=["python", "example.py"]).expect(0)


def test_the_notebook_pages_example(box):
    (box.dir / "cells.py").write_text(blocks("docs/notebook.md", "python")[0])
    box.call("python", "cells.py", env=AS_TYPED).expect(0)


@pytest.mark.slow
def test_the_lines_for_moving_from_mpirun(box):
    for name in ("solver", "a", "b"):
        (box.dir / box.write(f"#!/bin/sh\necho {name}\n", name)).chmod(0o755)
    box.write("barrier(); os.write(1, b'script\\n')", "script.py")
    page = (ROOT / "docs/mpi.md").read_text()
    pairs = re.findall(r"^\| `(mpirun .*)` \| `(.*)` \|$", page, re.M)
    assert len(pairs) == 3
    for before, after in pairs:
        theirs, ours = box.call("sh", "-c", before), box.call("sh", "-c", after, env=AS_TYPED)
        ours.expect(0)
        assert sorted(ours.out.split()) == sorted(theirs.out.split()) != []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.slow
def test_the_script_for_any_server_restarts_a_hang_and_ends_with_the_server(box):
    source = """
        import http.server
        class Health(http.server.BaseHTTPRequestHandler):
            def do_GET(self): self.send_response(200), self.end_headers(), self.wfile.write(b"ok")
        server = http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Health)
        server.handle_request()
        if os.environ["RANKGUARD_ATTEMPT"] == "1": hang()
        """
    box.write(source, "server.py")
    script = blocks("docs/tensorrt-llm.md", "bash")[1]
    for theirs, ours in {
        "sleep 10": "sleep 0.2",
        "2m": "3s",
        "localhost:8000": "127.0.0.1:$PORT",
    }.items():
        script = script.replace(theirs, ours)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = AS_TYPED | {"PORT": str(free.getsockname()[1]), "no_proxy": "*"}
    job = box.call("sh", "-c", script, env=env).expect(0)
    assert [one["exit_code"] for one in job.record["attempts"]] == [123, 0] and not job.out
