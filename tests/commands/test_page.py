"""`rankguard report --html`, in a real browser."""

import json

import pytest

import made_up_week
from browser import Browser
from harness import ROOT, until

HOSTILE = "</pre></title><script>document.title='run'</script><img src=x onerror=alert(1)>\"'&amp;"
OVERFLOWS = "document.documentElement.scrollWidth > innerWidth"


@pytest.fixture
def browser(tmp_path):
    browser = Browser(tmp_path / "profile")
    yield browser
    browser.close()


def page_of(box, *job):
    done = box.call("rankguard", "report", *job, "--html", "page.html")
    assert (done.code, done.err) == (0, "")
    return box.dir / "page.html"


def test_a_real_job_that_crashed_and_then_hung(box, browser):
    source = f"""
        def sits_here(): hang()
        for _ in range(6): rankguard.heartbeat(), barrier(), time.sleep(0.15)
        if os.environ["RANKGUARD_ATTEMPT"] == "1" and me() == 1: raise ValueError({HOSTILE!r})
        sits_here() if me() == 2 else barrier()
        """
    flags = "--each", "--max-restarts=1", "--stall-timeout=2", "--stall-start-timeout=1m"
    command = ["python", box.write(source), HOSTILE]
    box.run(None, *flags, "--trace-mpi", n=4, command=command).expect(123, "stall", rank=2)
    browser.open(page_of(box))
    seen = browser.value("document.body.innerText")
    assert f"raised ValueError: {HOSTILE}" in seen and "in sits_here" in seen
    assert "Hang (1)" in seen and "Program failed (1)" in seen and "Making progress" in seen
    assert browser.value("document.querySelector('.waits .culprit').innerText") == "rank 2"
    assert (browser.count(".host i"), browser.count(".host i.failed")) == (4, 2)
    assert browser.count("script, img, a, link, iframe") == 0 and not browser.heard(
        "Log.entryAdded"
    )
    assert len(browser.heard("Network.requestWillBeSent")) == 1  # the page itself


def test_ten_thousand_ranks_and_200_attempts_fit_a_few_screens(box, browser):
    page = page_of(box, made_up_week.write(box.dir, 10_000, 200))
    assert page.stat().st_size < 1 << 20
    for width, screens in (400, 12), (1200, 4):
        browser.open(page, width)
        assert not browser.value(OVERFLOWS)
        assert browser.value("document.body.scrollHeight") < 900 * screens
    assert (browser.count(".host:not(.unused) i"), browser.count(".mark")) == (10_000, 200)
    assert browser.count(".host i.slow") == 1 and browser.count(".host.hardware") > 10
    assert "Ranks 0-76,78-9999" in browser.value("document.body.innerText")


def test_any_text_of_a_record_stays_text(box, browser):
    def spoiled(value, name=""):
        if isinstance(value, dict):
            is_named_by_job = name in ("placement", "seconds")
            return {k + HOSTILE * is_named_by_job: spoiled(v, k) for k, v in value.items()}
        if isinstance(value, list):
            return [spoiled(one, name) for one in value]
        is_text = isinstance(value, str) and not name.endswith(("at", "stacks"))
        return value + HOSTILE + "\ud800\x1b\u202e" if is_text else value

    path = made_up_week.write(box.dir, 128, 9)
    path.write_text(json.dumps(spoiled(json.loads(path.read_text()))))
    with open(box.dir / "week.stacks.txt", "a") as stacks:
        stacks.write(f"== rank 3 ==\n{HOSTILE}{'x' * 5000}\n")
    browser.open(page_of(box, path))
    assert browser.count("script, img, [onerror]") == 0 and not browser.value(OVERFLOWS)
    assert HOSTILE in browser.value("document.title")
    assert HOSTILE in browser.value("document.querySelector('.host').title")


def test_a_first_releases_record_and_a_running_job_have_pages(box):
    assert "Where the time went" in page_of(box, ROOT / "tests/fixtures/format-1.json").read_text()
    job = box.start('mark("up"), await_file("go")', "--each")
    until(lambda: box.has("up") and job.record.get("placement"))
    assert "RUNNING" in page_of(box).read_text()
    (box.dir / "go").touch()
    job.finish().expect(0)
    assert "FINISHED" in page_of(box).read_text()


def test_no_file_but_an_earlier_page_is_replaced(box):
    (box.dir / "index.html").write_text("<!DOCTYPE html>mine")
    done = box.call(
        "rankguard", "report", ROOT / "tests/fixtures/format-1.json", "--html=index.html"
    )
    assert done.code == 1 and "did not write" in done.err
    assert box.read("index.html") == "<!DOCTYPE html>mine"
