"""GPUs for a test's jobs: the real nvidia-ml-py, on the library of programs/nvml.c."""

import subprocess
from pathlib import Path

from harness import PROGRAMS, until

WHOLE_GPU = 0xFFFFFFFF
# For a rank's own source: it acts on the GPUs of its host, as a program or a fault would.
IN_A_RANK = f"""
    def put(name, text, mode="w"):
        host = f"{{os.environ['FAKE_GPUS']}}/{{os.uname().nodename}}"
        folder = host if os.path.exists(host) else os.environ["FAKE_GPUS"]
        with open(f"{{folder}}/{{name}}", mode) as f:
            f.write(f"{{text}}\\n")
    def xid(gpu, number, instance={WHOLE_GPU}): put("xids", f"{{gpu}} {{number}} {{instance}}", "a")
    FIRST = os.environ["RANKGUARD_ATTEMPT"] == "1"
    """


def build(folder):
    library = Path(folder, "libnvidia-ml.so.1")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, PROGRAMS / "nvml.c"], check=True)


class Gpus:
    def __init__(self, folder, library_folder, count=4):
        self.dir, self._count = Path(folder), count
        self.dir.mkdir()
        self.put("count", count)
        self.env = {"FAKE_GPUS": str(self.dir), "LD_LIBRARY_PATH": str(library_folder)}

    def of_host(self, name):
        return Gpus(self.dir / name, self.env["LD_LIBRARY_PATH"], self._count)

    def put(self, name, text):
        (draft := self.dir / f".{name}").write_text(f"{text}\n")
        draft.replace(self.dir / name)

    def xid(self, gpu, number, instance=WHOLE_GPU):
        with open(self.dir / "xids", "a") as file:
            file.write(f"{gpu} {number} {instance}\n")

    def calls(self):
        """Each is a pid and a name."""
        path = self.dir / "calls"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def await_reading(self):
        """One that began after now, and has ended."""

        def names():
            return " ".join(call[-1] for call in self.calls()[before:])

        before = len(self.calls())
        until(lambda: "EventSetWait" in names().partition("GetMemoryInfo")[2], "a reading")
