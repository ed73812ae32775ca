"""Secrets in a command line stay out of what we write."""

import json
import shlex

import pytest

from harness import AS_TYPED, ROOT
from rankguard_launcher.model import masking
from rankguard_launcher.sinks import store, trace

# Each @@ stands for a secret.
SECRET = r"""
env HF_TOKEN=@@ prog
env A=1 AWS_SECRET_ACCESS_KEY=@@ WANDB_API_KEY=@@ PGPASSWORD=@@ MYSQL_PWD=@@ hf_token=@@ prog
env HF_TOKEN_WRITE=@@ GITHUB_PAT=@@ SECRET_KEY_BASE=@@ TOKEN2=@@ prog
prog --token @@ --epochs 3
prog --api-key=@@ --hub_token @@ --apiKey @@ -password @@ --client-secret @@ --key @@
prog db.password=@@ +wandb.api_key=@@ lr=3
prog --export=ALL,HF_TOKEN=@@,A=1 --env=API_KEY=@@
prog postgres://me:@@@db:5432/x https://@@@github.com/a redis://:@@@cache
prog https://x-access-token:@@@github.com/a 'https://host/a?x=1&token=@@&key=@@&y=2'
prog --config '{"api_key": "@@", "lr": 3}'
curl -H 'Authorization: Bearer @@' -H 'X-Api-Key: @@' -u me:@@ https://host
curl https://hooks.slack.com/services/@@ -d x
sshpass -p @@ ssh host
sh -c 'HF_TOKEN=@@ python train.py --max-tokens 5'
bash -lc 'export API_KEY="@@"; prog --token @@&& other --password=@@|cat'
sh -c "wandb login @@; docker login -u me -p @@; prog --token '@@' x"
sh -c 'ssh host "prog --token \"@@\" x"'
python -c 'login(token="@@"); os.environ["HF_TOKEN"] = "@@"; run(["prog", "--token", "@@"])'
"""
PLAIN = r"""
prog --max-tokens 5 --tokenizer x --tokens 7 --max_new_tokens=9 --max-token 5 --token-budget 90
prog --eos-token '</s>' --pad_token_id 50 --sort-key loss --keys abc --monkey abc --author me
prog --token-file /a/b --password-stdin --use-auth-token True --token --verbose --passes 20
env TOKENIZERS_PARALLELISM=false MAX_TOKENS=512 PWD=/work HF_TOKEN_PATH=/a KEYWORD=abc prog
prog http://host:80/a@b ssh://git@host/a git@host:a/b http://auth:8080 me@host
sh -c 'prog --token $HF_TOKEN --api-key "${KEY}" --password "$(cat file)"'
sh -c 'curl -H "Authorization: Bearer $TOKEN" https://me:$PASSWORD@host'
python -u -c 'sorted(words, key=len); print(token == 3)'
"""


@pytest.mark.parametrize("line", SECRET.strip().splitlines())
def test_a_secret_is_masked_and_nothing_else(line):
    given, masked = (shlex.split(line.replace("@@", word)) for word in ("s3cr3t", masking.MASK))
    assert masking.command(given) == masked == masking.command(masked)
    assert masking.Secrets(given, {}).hide("bad 's3cr3t'!") == "bad '***'!"


@pytest.mark.parametrize("line", PLAIN.strip().splitlines())
def test_what_only_looks_like_one_stays(line):
    assert masking.command(shlex.split(line)) == shlex.split(line)


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        (["env", "PASSWORD=a b;c'd", "x"], ["env", "PASSWORD=***", "x"]),
        (["x", "--password", "-a b\n$c"], ["x", "--password", "***"]),
        (
            ["x", "db://me:a@b@host", "db://me:a/b@host"],
            ["x", "db://me:***@host", "db://me:***@host"],
        ),
        (["x", "hf_" + "a" * 34, "sk-" + "b" * 40], ["x", "***", "***"]),
        (["x", "", "--token"], ["x", "", "--token"]),
    ],
)
def test_odd_values(given, masked):
    assert masking.command(given) == masked


def test_no_file_summary_hook_or_subcommand_has_one_though_the_program_repeats_it(box):
    flags = ["--metrics", "job.prom", "--report", "r.json", "--probe", "true --password s3cr3t-1"]
    flags += ["--on-exit", 'API_KEY=s3cr3t-2 true; echo "$RANKGUARD_SUMMARY" >told']
    program = box.write("raise ValueError(sys.argv[1:], os.environ['HF_TOKEN'][:9])")
    command = ["env", "HF_TOKEN=s3cr3t-3", "python", program, "--token", "s3cr3t-4"]
    job = box.call("rankguard", *flags, *command, env=AS_TYPED).expect(1, "task-failed")
    assert job.record["command"] == ["env", "HF_TOKEN=***", "python", program, "--token", "***"]
    assert box.metrics()["job_info"][0].labels["command"] == "python"
    assert "ValueError: (['--token', '***'], '***')" in (box.dir / "told").read_text()
    paths = [box.dir / "job.prom", box.dir / "r.json", *box.dir.glob("state/*/jobs/*")]
    assert "s3cr3t" not in "".join([*job.said, *(path.read_text() for path in paths)])
    assert "s3cr3t-4" in job.err  # the program's own output is its own


def test_what_an_earlier_release_wrote_is_masked_when_it_is_read(tmp_path):
    record = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    record["command"], record["cause"]["message"] = ["prog", "--token=s3cr3t"], "bad s3cr3t"
    events = json.loads((ROOT / "tests/fixtures/format-1.trace").read_text())
    events["settings"] |= {"probe": "check --token s3cr3t", "leader": ["x", "--key=s3cr3t"]}
    for document, load in (record, store.load), (events, trace.load):
        (tmp_path / "old").write_text(json.dumps(document))
        assert "s3cr3t" not in json.dumps(load(str(tmp_path / "old")))
