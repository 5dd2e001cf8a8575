"""What the diagnosis makes of logged losses, and of batches that differ in size."""

import math
import random

import pytest

import stepring
from stepring.live import Follower
from support.jobs import Script

NAN = float("nan")


def write(job, losses, at=1.0, first=0):
    for step, loss in enumerate(losses, first):
        job.span("BATCH", at, at := at + 0.1, step)
        job.emit(at, "METRICS", step, loss=loss)
    return at


def of_type(kind, path="run"):
    return [each for each in stepring.open_run(path).report()["findings"] if each["type"] == kind]


def diverged(losses, path="run"):
    with Script(path, 0) as job:
        job.end(write(job, losses))
    return of_type("diverged", path)


def falling(count, noise=0.03, seed=0):
    draw = random.Random(seed)
    return [
        (2.5 + 8 * math.exp(-8 * i / count)) * draw.lognormvariate(0, noise) for i in range(count)
    ]


@pytest.mark.parametrize(
    ("losses", "step"),
    [
        (falling(60) + [NAN] * 40, 60),
        (falling(30) + [math.inf] + falling(29) + [math.inf] * 5, 60),
        ([NAN] * 10, 0),
        (falling(300) + [40, 20, 12] + [7.5] * 100, 300),
        (falling(100) + [2.5 * 1.2**i for i in range(1, 100)], 104),
        ([2.0] * 100 + [50.0] * 30, 100),
        (falling(20_000) + [9.0] * 1000, 20_000),
    ],
)
def test_a_loss_that_is_lost_for_good_has_diverged(losses, step):
    (finding,) = diverged(losses)
    assert finding["step"] == pytest.approx(step, abs=max(1, len(losses) / 128))
    report = stepring.open_run("run").report()
    lost = 1 - finding["step"] / len(losses)
    assert report["loss_s"]["diverged"] == pytest.approx(lost * 0.1 * len(losses), abs=0.2, rel=0.2)


def healthy(seed):
    draw = random.Random(seed)
    yield falling(500, 0.5, seed)
    yield [NAN if i % 50 == 49 else each for i, each in enumerate(falling(300, seed=seed))]
    yield falling(200) + [30 * 0.9**i + 2.5 for i in range(100)]  # a spike that passes
    yield falling(200) + falling(60, seed=seed)  # another model
    yield [draw.gauss(0, 0.1) + (i > 200) * 5 for i in range(400)]  # a policy's
    yield [(0.7 + i / 100) * draw.lognormvariate(0, 0.15) for i in range(600)]  # a generator's
    yield [0.01 * (1 + i) * draw.expovariate(1) for i in range(2000)]  # a value function's
    yield [draw.expovariate(1) * (draw.random() < 0.5) for _ in range(500)]


@pytest.mark.parametrize("seed", range(3))
def test_overflows_spikes_and_noisy_losses_have_not(seed):
    found = [diverged(losses, f"run{i}") for i, losses in enumerate(healthy(seed))]
    assert [index for index, each in enumerate(found) if each] == []


def test_one_rank_that_fails_on_its_first_nan_is_named():
    for rank in range(2):
        with Script("run", 0, rank) as job:
            job.end(write(job, [1.0] * 9 + [NAN if rank else 1.0]), "failed")
    (finding,) = of_type("diverged")
    assert (finding["rank"], finding["step"]) == (1, 9)


def test_it_is_found_live_and_goes_if_the_loss_comes_back():
    follower = Follower("run", live=True)

    def found():
        job.appender.commit()
        findings = follower.diagnose(follower.read().use).findings
        return [each.step for each in findings if each.type == "diverged"]

    with Script("run", 0) as job:
        at = write(job, [1.0] * 10 + [NAN] * 4)
        assert found() == []
        at = write(job, [NAN], at, 14)
        assert found() == [10]
        write(job, [1.0], at, 15)
        assert found() == []


def write_sized(path, tokens, seconds, inside):
    with Script(path, 0) as job:
        at = 1.0
        for step in range(400):
            job.emit(at, "BATCH_START", step)
            if inside:
                job.emit(at, "METRICS", step, tokens=tokens(step))
            job.emit(at := at + seconds(step), "BATCH_END")
            if not inside:
                job.emit(at, "METRICS", step, tokens=tokens(step))
        job.end(at)
    return {each["type"] for each in stepring.open_run(path).report()["findings"]}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("factor", "kind"),
    [
        (lambda step: 1 + (step >= 200), "slowdown"),
        (lambda step: 1 + step / 200, "slowdown"),
        (lambda step: 8 if step == 150 else 1, "stall"),
    ],
)
def test_a_step_that_holds_more_tokens_may_take_longer(factor, kind, inside):
    def tokens(step):
        return round(1000 * factor(step))

    def seconds(step):
        return 0.05 * factor(step) ** 1.1

    assert write_sized("larger", tokens, seconds, inside) <= {"compute_bound"}
    assert kind in write_sized("slower", lambda step: 1000, seconds, inside)
    assert write_sized("both", tokens, lambda step: 0.05 * factor(step) ** 3, inside) >= {kind}
