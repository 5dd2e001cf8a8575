"""The Keras callback on each back end. The fits themselves are in support/keras_job.py."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from support.processes import run_command, run_script, warnings_in

PHASES = ("FORWARD", "BACKWARD", "OPTIMIZER")
# Hundreds of fits compile the same few tiny functions.
QUICK_COMPILING = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
_results = {}


@pytest.fixture(scope="module", params=["tensorflow", "torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture
def case(backend, tmp_path):
    """`case(name)` is what that case recorded. A back end's first test runs them all."""
    if backend not in _results:
        _results[backend] = None
        env = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
        env |= QUICK_COMPILING | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
        env["PYTHONPATH"] = str(Path(__file__).parents[1])
        run_command([sys.executable, "-m", "support.keras_job"], env=env, timeout=600)
        _results[backend] = json.loads(Path("cases.json").read_text())
    assert _results[backend], "the job failed in an earlier test"

    def case(name, warnings=0):
        result = _results[backend][name]
        assert "crash" not in result, result["crash"]
        assert len(warnings_in(result["stderr"])) == warnings, result["stderr"]
        return result

    return case


def steps(spans, name="BATCH", status="ok"):
    return [step for each, step, outcome in spans if (each, outcome) == (name, status)]


def not_ok(result):
    return [(name, status) for name, _, status in result["spans"] if status != "ok"]


def named(result, name):
    return [event for event in result["events"] if event["event"] == name]


def attribute(result, name, key):
    return [event["attributes"][key] for event in named(result, name)]


def test_a_fit_gives_its_spans_in_order(case, backend):
    result = case("whole_fit")
    each_batch = ("DATA", "BATCH", *(PHASES if backend == "torch" else ()))
    expected = [["TRAINING", None, "ok"]]
    for first in (0, 5):
        expected.append(["EPOCH", None, "ok"])
        expected += [[name, first + index, "ok"] for index in range(5) for name in each_batch]
        expected += [["VALIDATION", first + 4, "ok"], ["CHECKPOINT", first + 4, "ok"]]
    assert result["spans"] == expected
    assert attribute(result, "EPOCH_START", "epoch") == [0, 1]
    assert attribute(result, "CHECKPOINT_SAVED", "path") == ["1.keras", "2.keras"]
    assert (result["state"], result["closed"]) == ("finished", True)


def test_the_model_and_its_checkpoint_are_bit_for_bit_as_without_us(case):
    result = case("whole_fit")
    plain, ours, saved = result["weights"]
    assert plain == ours == saved
    assert result["left_on_model"] == []


def test_dispatch_is_as_without_us_and_batches_stay_in_order(case, backend):
    result = case("dispatch")
    assert result["with"] == result["without"] == [backend == "tensorflow"]
    marks = [each["event"] for each in result["events"] if each["event"][:4] in ("DATA", "BATC")]
    assert marks == ["DATA_START", "DATA_END", "BATCH_START", "BATCH_END"] * 5


def test_a_slow_generator_is_input_wait_and_its_end_is_no_batch(case, backend):
    result = case("slow_input")
    assert steps(result["spans"]) == steps(result["spans"], "DATA") == [0, 1, 2, 3]
    assert not_ok(result) == [("DATA", "skipped")]
    if backend != "tensorflow":  # which reads ahead on threads of its own
        start, end = (named(result, name)[3]["time_ns"] for name in ("DATA_START", "DATA_END"))
        assert end - start > 45e6


def test_steps_count_batches_when_a_call_runs_several(case):
    result = case("several_steps_a_call")
    assert steps(result["spans"]) == [0, 2, 4, 5, 7, 9]
    assert attribute(result, "BATCH_START", "batches") == [2, 2, 1] * 2
    assert result["report"]["metrics"]["training_batch_count"] == 10
    assert [(each["batches"], each["step"]) for each in result["report"]["per_rank"]] == [(10, 9)]
    assert result["weights"][0] == result["weights"][1]


@pytest.mark.parametrize(("epochs", "last"), [("whole", [15, 17, 19]), ("rounded", [9])])
def test_initial_epoch_gives_the_steps_of_an_unbroken_fit(case, epochs, last):
    unbroken, resumed = map(steps, case("several_steps_a_call")[epochs])
    assert unbroken[-len(last) :] == last
    assert resumed[0] == last[0]


def test_global_step_counts_updates_under_accumulation(case):
    result = case("accumulation")
    assert steps(result["spans"]) == [0, 1, 2, 3, 4]
    assert attribute(result, "BATCH_START", "global_step") == [0, 0, 1, 1, 2]


def test_a_fit_that_raises_is_failed_and_the_next_is_clean(case):
    first, again = case("failures")["batch"], case("failures")["again"]
    assert (first["raised"], steps(first["spans"])) == ("RuntimeError", [0, 1, 2])
    assert (steps(again["spans"]), not_ok(again)) == ([0, 1, 2, 3, 4], [])
    assert (first["state"], again["state"]) == ("failed", "finished")
    assert first["path"] != again["path"]


@pytest.mark.parametrize(
    ("where", "inner"),
    [
        ("batch", ["EPOCH"]),
        ("input", ["EPOCH", "DATA"]),
        ("save", ["EPOCH", "CHECKPOINT"]),
        ("validation", ["EPOCH", "VALIDATION"]),
        ("begin", []),
        ("end", []),
        ("step", ["EPOCH", "BATCH"]),
    ],
)
def test_an_exception_fails_the_spans_that_it_leaves(case, backend, where, inner):
    result = case("failures")[where]
    if (where, backend) == ("step", "torch"):
        inner = [*inner, "FORWARD"]
    assert not_ok(result) == [(name, "failed") for name in ("TRAINING", *inner)]
    (kind,) = attribute(result, "EXCEPTION_DETECTED", "exception.type")
    assert kind.endswith(result["raised"])
    assert (result["state"], result["closed"]) == ("failed", True)
    assert named(result, "CHECKPOINT_SAVED") == []


def test_ctrl_c_stops_the_run(case):
    result = case("failures")["interrupt"]
    assert (result["raised"], result["state"]) == ("KeyboardInterrupt", "stopped")


@pytest.mark.parametrize("order", ["before", "after"])
def test_steps_carry_on_from_a_backup(case, order):
    first, both = case("backups")[order]["first"], case("backups")[order]["both"]
    assert (first["state"], steps(first["spans"])) == ("failed", list(range(8)))
    assert (both["state"], steps(both["spans"])) == ("finished", [*range(8), *range(5, 10)])
    assert steps(both["spans"], "CHECKPOINT") == [4, 9]
    assert attribute(both, "CHECKPOINT_SAVED", "path") == [order, order]


def test_with_input_of_unknown_length_only_the_optimizer_tells_the_step(case):
    result = case("resume_of_unknown_length", warnings=1)
    assert "before epoch 1" in result["stderr"]
    assert len(steps(result["untrained"]["spans"])) == 3
    assert steps(result["trained"]["spans"]) == [3, 4, 5]


def test_each_batch_is_recorded_once_whatever_other_callbacks_do(case):
    result = case("busy_callbacks")
    assert steps(result["spans"]) == steps(result["spans"], "DATA") == [0, 1, 2, 3, 4]
    counts = Counter(name for name, _, _ in result["spans"])
    assert (counts["TRAINING"], counts["EPOCH"]) == (1, 1)
    assert (not_ok(result), result["state"]) == ([("VALIDATION", "failed")], "finished")
    assert result["paths"] == [result["path"]] * 3


def test_fits_inside_one_recorder_share_its_steps(case):
    assert steps(case("joined")["spans"]) == list(range(10))


def test_a_fit_that_ended_unseen_is_aborted_by_the_next(case):
    first, following = case("unseen_exception")["first"], case("unseen_exception")["next"]
    assert not_ok(first) == [("TRAINING", "aborted"), ("EPOCH", "aborted")]
    assert (first["state"], following["state"]) == ("stopped", "finished")
    assert steps(following["spans"]) == [0, 1, 2, 3, 4]


def test_a_loop_that_we_cannot_hook_gives_one_warning(case):
    assert case("foreign_loop", warnings=1)["path"] is None


def test_a_missing_method_gives_one_warning_and_the_rest_is_recorded(case):
    result = case("other_version", warnings=1)
    assert "_save_model" in result["stderr"]
    assert steps(result["spans"]) == [0, 1, 2, 3, 4]


def test_before_version_3_7_pytorchs_input_is_still_timed(case, backend):
    if backend != "torch":
        pytest.skip("the stand-in for the older iterator is PyTorch's")
    result = case("before_version_3_7")
    assert steps(result["spans"]) == steps(result["spans"], "DATA") == [0, 1, 2, 3, 4]


def test_no_line_of_a_hook_can_harm_training(case):
    result = case("injected")
    assert not result["problems"], "\n".join(result["problems"])
    assert any(name.endswith("Batches._before_call") for name in result["tried"])


def test_the_example_runs(case):
    assert "BATCH: 16 in" in case("example")["output"]


def test_without_keras_the_import_says_what_to_install():
    source = "import sys; sys.modules['keras'] = None; import stepring.adapters.keras"
    assert "pip install 'keras>=3'" in run_script(source, code=1).stderr


def test_samples_and_the_loss_need_no_code(case):
    result = case("whole_fit")
    logged = [each["attributes"] for each in named(result, "METRICS")]
    assert [each["samples"] for each in logged if "samples" in each] == [4] * 10
    losses = [each["loss"] for each in logged if "loss" in each]
    assert len(losses) == 10
    assert losses[4::5] == pytest.approx(result["history"])
