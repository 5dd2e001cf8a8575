"""The manual is true: its examples run, its links lead somewhere, and it leaves nothing out.

Every fenced block needs a runner for its language, and every shell line is run unless NOT_RUN gives
a reason. The examples' hosts and ports are replaced by this test's own, on loopback.
"""

import contextlib
import gzip
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import duckdb
import pytest
import trustme
import typer

import stepring
from stepring.cli._main import app
from stepring.config._options import Options
from stepring.devices._dcgm_counters import read_counters
from stepring.diagnosis.rules._rules import load_rules
from stepring.hyperpod import _config as hyperpod_config
from support.collector import Collector
from support.jobs import Script
from support.processes import (
    require_program,
    run_command,
    run_script,
    run_stepring,
    wait_until,
    warnings_in,
)
from support.servers import free_ports

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCE = re.compile(r"^ *(?:```|~~~)(\w*)\n(.*?)^ *(?:```|~~~)$", re.S | re.M)
COMMANDS = typer.main.get_command(app).commands

# Shell lines, by a pattern that they match.
NOT_RUN = {
    r"^pip install": "it needs a package index; `make dist-check` installs as a user would",
    r"^make ": "it would run these tests, or the benchmarks",
    r"^kubectl ": "it needs a Kubernetes cluster",
    r"\bsrun ": "it needs Slurm, which tests/cluster/test_slurm.py starts",
}
# Examples that only `make stress` runs, by a pattern that they match.
SLOW = {
    r"^stepring demo": "it trains for seconds, and tests/cli/ runs it too",
    r"\btorchrun ": "each of eight ranks imports PyTorch",
    r"^import (lightning|transformers)$|adapters\.keras": "the framework takes seconds to import",
}
# Blocks that another test runs, by their page and section. They are parts of the package.
RUN_ELSEWHERE = {("architecture.md", "Adding a finding"): "tests/diagnosis/test_new_finding.py"}


class Block(NamedTuple):
    page: str
    language: str
    code: str


def text_of(page):
    return PAGES[page].read_text()


BLOCKS = [Block(page, *found) for page in PAGES for found in FENCE.findall(text_of(page))]


def matches(patterns, code):
    return any(re.search(pattern, code, re.M) for pattern in patterns)


def is_run_elsewhere(block):
    before = FENCE.sub("", text_of(block.page).partition(block.code)[0])
    section = before.rpartition("\n## ")[2].partition("\n")[0]
    return (block.page, section) in RUN_ELSEWHERE


def blocks_of(language):
    return [
        pytest.param(each, id=each.page, marks=[pytest.mark.stress] * matches(SLOW, each.code))
        for each in BLOCKS
        if each.language == language and not is_run_elsewhere(each)
    ]


def lines_of(code):
    return [line for line in code.splitlines() if line.strip() and not line.startswith("#")]


def write_run(name):
    """Two ranks, of which one fails after 50 steps, and the attempt that finishes the job."""
    path = Path("stepring-runs", name)
    for start, outcome in ((0, "failed"), (100, "finished")):
        for rank in range(2):
            with Script(path, start, rank) as process:
                process.batches(start // 2, *range(start + 1, start + 52))
                process.end(start + 52, outcome)
    return path


def test_no_block_is_left_without_a_runner():
    # `text` is a diagram or a sample of output. The rest each have a test below.
    known = {"text", "sh", "python", "yaml", "json", "csv", "sql", "promql"}
    assert [each for each in BLOCKS if each.language not in known] == []
    fences = sum(len(re.findall(r"```|~~~", text_of(page))) for page in PAGES)
    assert fences == 2 * len(BLOCKS)
    assert [each.language for each in BLOCKS if is_run_elsewhere(each)] == ["python", "yaml"]
    for (_, section), test in RUN_ELSEWHERE.items():
        assert f"## {section}" in (ROOT / test).read_text()


# Shell

TRAIN = """
import stepring
with stepring.start() as recorder:
    for _ in recorder.iterate(range(3)):
        with recorder.span("BATCH"):
            pass
"""
TRAIN_UNCHANGED = """
import torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(3, 1)):
    model(batch).sum().backward()
    optimizer.step()
"""
SETTINGS = """
import os
from stepring.config._options import resolve_settings
print(*resolve_settings({}, os.environ).sources.values())
"""


def write_named_files(code):
    """The runs and files that the examples take as given."""
    for name in ("before", "after", "NAME"):
        write_run(name)
    for alias, name in (("RUN", "NAME"), ("baseline", "before"), ("candidate", "after")):
        os.symlink(f"stepring-runs/{name}", alias)
    Path("train.py").write_text(TRAIN_UNCHANGED if "torchrun" in code else TRAIN)
    Path("rules.yaml").write_text(next(each.code for each in BLOCKS if each.page == "rules.md"))
    Path("token").write_text("a-token-of-some-length\n")
    Path("rank0.jsonl").write_text('{"time_ns": 1700000000000000000, "event": "X"}\n')
    line = b'{"time_ns": 1700000000000000000, "event": "X", "rank": 1}\n'
    Path("rank1.jsonl.gz").write_bytes(gzip.compress(line))
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("cert.pem")
    certificate.private_key_pem.write_to_path("key.pem")


def on_loopback(code, collector):
    server, *spare = free_ports(5)
    changes = {
        "http://localhost:4318": collector.endpoint,
        "https://prometheus.example": collector.endpoint,
        "https://server:4318": f"https://127.0.0.1:{server}",
        "stepring serve": f"stepring serve --grpc-port 0 --http-port {server}",
        "torchrun": "torchrun --standalone --local-addr 127.0.0.1",
        "0.0.0.0": "127.0.0.1",
        "localhost": "127.0.0.1",
        "/data/runs": "served",
        "/etc/dcgm-exporter/default-counters.csv": "counters.csv",
    } | dict(zip(("9400", "9464", "5555", "5556"), map(str, spare), strict=True))
    code = re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], code)
    assert set(re.findall(r"://([^/:\s]+)", code)) <= {"127.0.0.1"}, "add its host to `changes`"
    assert "sigv4" not in code, "list it in NOT_RUN"
    return code


@contextlib.contextmanager
def serving(line):
    with subprocess.Popen(["bash", "-c", f"exec {line}"], stdout=subprocess.PIPE) as server:
        try:
            assert any(b"/metrics" in said for said in server.stdout)
            yield
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0


@pytest.mark.usefixtures("pauses", "stacks")
@pytest.mark.parametrize("block", blocks_of("sh"))
def test_a_shell_example_succeeds_with_no_warning(block, monkeypatch):
    run_command(["bash", "-n", "-c", block.code])
    lines = [line for line in lines_of(block.code) if not matches(NOT_RUN, line)]
    if not lines:
        pytest.skip(next(why for pattern, why in NOT_RUN.items() if matches([pattern], block.code)))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    write_named_files(block.code)
    Path("counters.csv").write_text(next(each.code for each in BLOCKS if each.language == "csv"))
    with Collector("http/protobuf") as collector, contextlib.ExitStack() as servers:
        exports = []
        for line in on_loopback("\n".join(lines), collector).splitlines():
            if line.startswith("export "):
                exports.append(line)
            elif line.startswith("stepring serve"):
                servers.enter_context(serving(line))
            else:
                result = run_command(["bash", "-ec", "\n".join([*exports, line])])
                assert warnings_in(result.stderr) == []
                if "train.py" in line:
                    assert stepring.open_run().report()["metrics"]["training_batch_count"] == 3
        if lines[-1].startswith("export "):  # then the settings are all that there is to try
            settings = shlex.join([sys.executable, "-c", SETTINGS])
            used = run_command(["bash", "-ec", "\n".join([*exports, settings])]).stdout.split()
            assert set(re.findall(r"STEPRING_\w+", block.code)) <= set(used)
        if "localhost:4318" in block.code:
            wait_until(lambda: collector.spans)


def test_a_command_that_the_manual_quotes_has_only_real_flags():
    quoted = [
        found
        for page in PAGES
        for found in re.findall(r"(?:^|`)stepring ([a-z-]+)([^`\n]*)", without_prose(page), re.M)
    ]
    assert len(quoted) > 50
    for name, rest in quoted:
        words = shlex.split(rest.partition(" -- ")[0], comments=True)
        assert {word for word in words if re.match(r"--?\w", word)} <= flags_of(name), (name, rest)


def without_prose(page):
    shell = [each.code for each in BLOCKS if (each.page, each.language) == (page, "sh")]
    return "\n".join([*shell, *re.findall(r"`[^`]+`", FENCE.sub("", text_of(page)))])


def flags_of(command):
    return {flag for each in COMMANDS[command].params for flag in each.opts if flag.startswith("-")}


# Python

# The names that an example takes as given, by the adapter that it imports.
PRELUDES = {
    None: """
import concurrent.futures, types, stepring
loader, epochs, restored_step, state = range(3), 1, 0, {}
model = lambda batch: types.SimpleNamespace(backward=lambda: None)
train_step = lambda batch: 0.5
async_save = lambda state: concurrent.futures.ThreadPoolExecutor().submit(print)
""",
    "lightning": """
import lightning, torch
class Model(lightning.LightningModule):
    def training_step(self, batch, _):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
model, loader = Model(), torch.utils.data.DataLoader(torch.ones(4, 1))
model.layer = torch.nn.Linear(1, 1)
""",
    "keras": """
import keras, numpy
x = y = numpy.ones((3, 1))
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss="mse")
""",
    "transformers": """
from support.transformers_job import make_trainer
made = make_trainer()
model, args, data = made.model, made.args, made.train_dataset
""",
}


@pytest.mark.usefixtures("pauses", "stacks")
@pytest.mark.parametrize("block", blocks_of("python"))
def test_a_python_example_runs_with_no_warning(block):
    compile(block.code, block.page, "exec")
    adapter = re.search(r"stepring\.adapters\.(\w+)|$", block.code)[1]
    if adapter == "ray":
        pytest.skip("it is only compiled, since running it would start a Ray cluster")
    if block.code.startswith("run = "):  # it only reads
        write_run("NAME")
    env = {"KERAS_BACKEND": "torch", "PYTHONPATH": str(ROOT / "tests"), "HF_HUB_OFFLINE": "1"}
    assert warnings_in(run_script(PRELUDES[adapter] + block.code, env=env).stderr) == []
    report = stepring.open_run().report()
    assert (report["state"], report["complete"]) == ("finished", True)
    if adapter or "BATCH" in block.code:
        assert report["metrics"]["training_batch_count"] > 0


# Data


@pytest.mark.parametrize("block", blocks_of("yaml"))
def test_example_rules_load_and_change_the_built_in_ones(block):
    Path("rules.yaml").write_text(block.code)
    assert load_rules("rules.yaml") != load_rules()


@pytest.mark.parametrize("block", blocks_of("csv"))
def test_example_counters_add_the_fields_that_the_page_names(block):
    Path("counters.csv").write_text(block.code)
    extras = read_counters("counters.csv", (), pytest.fail)
    assert extras
    assert [each for each in extras.values() if f"`{each.name}`" not in text_of(block.page)] == []


@pytest.mark.parametrize("block", blocks_of("sql"))
def test_an_example_query_finds_rows(block):
    run_stepring("export", write_run("NAME"), "-o", "spans.parquet")
    assert duckdb.sql(block.code).fetchall()


@pytest.mark.parametrize("block", blocks_of("promql"))
def test_an_example_expression_parses(block):
    rule = {"record": "example", "expr": block.code}
    Path("rules.json").write_text(json.dumps({"groups": [{"name": "manual", "rules": [rule]}]}))
    run_command([require_program("promtool"), "check", "rules", "rules.json"])


def event_line(example):
    Path("line.jsonl").write_text(json.dumps(example))
    run_stepring("import", "line.jsonl", "-o", "run")
    lines = map(
        json.loads, run_stepring("export", "run", "--format=jsonl", "-o-").stdout.splitlines()
    )
    line = next(each for each in lines if each["event"] == example["event"])
    return {key: value for key, value in line.items() if key not in ("host", "resource", "state")}


def cursor(example):
    with Collector("http/protobuf") as collector:
        run_stepring("export", path := write_run("NAME"), "--otlp", collector.endpoint)
    return json.loads(next(path.glob("export/*/*.logs.json")).read_text())


@pytest.mark.parametrize("block", blocks_of("json"))
def test_example_json_is_what_stepring_reads_or_writes(block):
    example = json.loads(block.code)
    if block.page == "hyperpod.md":  # only read: its collector is a host of AWS's
        Path(hyperpod_config.FILE_NAME).write_text(block.code)
        assert hyperpod_config.from_file()["exporters"] == example["exporters"]
    else:
        real = {"formats.md": event_line, "otlp.md": cursor}[block.page](example)
        assert {k: type(v) for k, v in example.items()} == {k: type(v) for k, v in real.items()}


# What the manual must have


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_path_leads_somewhere(page):
    prose = FENCE.sub("", text_of(page))
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in link]
    assert [link for link in links if not resolves(link, PAGES[page])] == []
    paths = re.findall(r"`((?:benchmarks|bindings|csrc|examples|src|tests)/[\w/.]*)`", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_that_the_source_names_exists():
    named = {
        link
        for folder in ("benchmarks", "bindings", "csrc", "examples", "src", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".pyi", ".pyx", ".pxi", ".h", ".cpp", ".yaml", ".js")
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert named
    assert [link for link in named if not resolves(link, PAGES["README.md"])] == []


def test_the_readme_lists_every_page_and_extra():
    readme = text_of("README.md")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert [name for name in extras if f"`{name}`" not in readme] == []
    assert [page for page in PAGES if f"{page})" not in readme] == ["README.md"]


def test_the_table_of_options_has_each_option():
    listed = re.findall(r"^\| `(\w+)` \|", text_of("configuration.md"), re.M)
    assert sorted(listed) == sorted(Options._fields)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_and_its_flags_are_on_a_page_that_shows_it(command):
    code = "\n".join(each for each in map(without_prose, PAGES) if f"stepring {command}" in each)
    assert code
    flags = [each.opts for each in COMMANDS[command].params if each.opts[0].startswith("-")]
    words = set(re.findall(r"[\w-]+", code))
    assert [spellings for spellings in flags if words.isdisjoint(spellings)] == []


def test_the_json_of_a_report_and_a_comparison_is_documented():
    path = write_run("NAME")
    report = stepring.open_run(path).report()
    comparison = json.loads(run_stepring("compare", path, path, "--json").stdout)
    rows = [report[key][0] for key in ("per_rank", "spans", "faults")]
    parts = [
        report,
        *rows,
        report["events"],
        report["checkpoint_advice"],
        comparison,
        comparison["a"],
    ]
    pages = {
        "reports.md": [key for part in parts for key in part],
        "goodput.md": report["time_s"],
        "findings.md": report["diagnosis"],
        "metrics.md": report["metrics"],
    }
    assert [
        key for page, keys in pages.items() for key in keys if f"`{key}`" not in text_of(page)
    ] == []
