"""A run in a notebook, and its tables in pandas."""

import sys
from xml.etree.ElementTree import fromstring

import pytest
from IPython.core.formatters import DisplayFormatter

import stepring
from support.fleet import BACKWARD_S, FORWARD_S, write_job
from support.jobs import Script

HOSTILE = "<script>alert(1)</script>"
TABLES = "spans steps span_totals findings faults fixes ranks losses readings".split()  # noqa: SIM905


@pytest.fixture
def run():
    write_job("job", ["a", HOSTILE], slow=1, ends={0: (0.01, f"{HOSTILE} & more")})
    return stepring.open_run("job")


def test_ipython_shows_the_verdict_with_users_text_as_text(run):
    shown, _ = DisplayFormatter().format(run)
    assert shown["text/plain"] == repr(run)
    cell = fromstring(shown["text/html"])
    assert not {each.tag for each in cell.iter()} & {"script", "style"}
    text = "".join(cell.itertext())
    assert f"Rank 1 on {HOSTILE} held the others up" in text
    assert "waiting for a straggler" in text
    assert f"RuntimeError: {HOSTILE} & more" in text


def test_the_tables_agree_with_the_report(run):
    report = run.report()
    assert (
        len(run.to_pandas())
        == len(run.spans()["rank"])
        == run.to_pandas("span_totals")["count"].sum()
    )
    findings = run.to_pandas("findings")
    assert list(findings) == list(report["findings"][0])
    assert findings.query("type == 'straggler'")[["rank", "host"]].values.tolist() == [[1, HOSTILE]]
    assert run.to_pandas("faults").exception[0]["message"] == f"{HOSTILE} & more"
    assert run.to_pandas("ranks").host.tolist() == ["a", HOSTILE]
    assert run.to_pandas("fixes").kind[0] == "straggler"
    losses = run.to_pandas("losses").set_index("kind")
    assert losses.seconds.to_dict() == report["loss_s"]
    assert losses.share.sum() == pytest.approx(1 - report["net_goodput"])

    steps = run.to_pandas("steps")
    assert len(steps) == 2 * report["diagnosis"]["steps"] == len(steps.groupby(["step", "rank"]))
    means = steps.groupby("rank")[["FORWARD_s", "BACKWARD_s", "step_s"]].mean()
    expected = [FORWARD_S, BACKWARD_S + 0.05, 0.15, FORWARD_S + 0.05, BACKWARD_S, 0.15]
    assert means.to_numpy().ravel() == pytest.approx(expected, rel=1e-4)


def test_a_run_with_no_steps_shows_itself_and_its_tables_keep_their_columns(run):
    with Script("bare", 0) as process:
        process.end(1)
    bare = stepring.open_run("bare")
    assert "No training batch" in DisplayFormatter().format(bare)[0]["text/html"]
    for name in TABLES:
        columns = list(bare.to_pandas(name))
        assert columns
        assert columns == list(run.table(name))[: len(columns)]


def test_a_wrong_name_and_a_missing_pandas_are_explained(run, monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'findings'"):
        run.table("finding")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        run.to_pandas("ranks")
    assert run.table("ranks")["rank"].tolist() == [0, 1]
