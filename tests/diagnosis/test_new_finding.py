"""A new kind of finding takes a detector and a rule, and no other change."""

import json
import re
import shutil
import sys
from pathlib import Path

import stepring
from support.ddp import Job
from support.processes import run_command

MANUAL = Path(__file__).parents[2] / "docs/architecture.md"


def test_the_manuals_detector_and_rule_give_a_finding_in_every_view(tmp_path):
    section = MANUAL.read_text().partition("## Adding a finding")[2]
    detector, rule = re.findall(r"```(?:python|yaml)\n(.*?)```", section, re.DOTALL)[:2]
    package = tmp_path / "copy/stepring"
    for folder in stepring.__path__:  # an editable install keeps the extensions apart
        shutil.copytree(folder, package, dirs_exist_ok=True)
    (package / "diagnosis/detectors/_retries.py").write_text(detector)
    with (package / "diagnosis/rules/rules.yaml").open("a") as rules:
        rules.write(rule.partition("rules:")[2])

    job = Job("run", 4)
    for step in range(60):
        job.emit(2, "RETRY_START")
        job.now[2] += 0.006
        job.emit(2, "RETRY_END")
        job.train([step])
    job.finish()
    env = {"PYTHONPATH": ":".join([str(package.parent), *sys.path])}
    command = sys.executable, "-S", "-m", "stepring"  # with no hook that finds the original
    result = run_command([*command, "report", "run", "--json", "--html", "page.html"], env=env)
    (found,) = (each for each in json.loads(result.stdout)["findings"] if each["type"] == "retries")
    assert found["rank"] == 2
    assert found["summary"] in Path("page.html").read_text()
    assert "retries" in run_command([*command, "top", "run"], env=env).stdout
