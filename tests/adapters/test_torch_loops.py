"""The spans that are inferred for loops of many habits. benchmarks/loops scores their times."""

import contextlib
import copy
import gc
import itertools
import threading
import time

import pytest
import torch
from torch import no_grad
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import stepring
from stepring.adapters.torch.loop._modules import Models
from support.journal import own_events, spans

pytestmark = pytest.mark.usefixtures("pauses")

ROWS = torch.arange(16.0).reshape(8, 2) / 16
LETTERS = {"DATA": "d", "BATCH": "|", "BACKWARD": "b", "OPTIMIZER": "o"}
LETTERS |= {"VALIDATION": "V", "INFERENCE": "I"}
LOOPS = []


def record(loop):
    gc.collect()  # or the first batches would wait for an earlier test's optimizer to step too
    with stepring.start(auto_instrument=True) as recorder:
        loop(*learner())
    return recorder.path


def shape(path):
    """A letter for each span, in order of start. FORWARD is left out: a pause can split one."""
    found = spans(path)
    assert {status for _, _, status in found} <= {"ok", "skipped"}
    return "".join(LETTERS.get(name, "") for name, _, status in found if status == "ok")


def notes(path):
    return " ".join(stepring.open_run(path).report()["diagnosis"]["notes"])


def learner():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def loader(count=3):
    return DataLoader(ROWS[:count])


def update(model, optimizer, x=ROWS):
    model(x).sum().backward()
    optimizer.step()


def ahead(batches):
    iterator = iter(batches)
    held = next(iterator)
    for following in iterator:
        yield held
        held = following
    yield held


def gives(expected, note=None):
    return lambda loop: LOOPS.append(pytest.param(loop, expected, note, id=loop.__name__))


@gives("d" + "|dbo" * 3)
def fetch_before_backward(model, optimizer):
    batches = iter(loader(4))
    x = next(batches)
    for _ in range(3):
        loss, x = model(x).sum(), next(batches)
        loss.backward()
        optimizer.step()


@gives("d" + "|bdo" * 3)
def fetch_before_the_step(model, optimizer):
    batches = iter(loader(4))
    x = next(batches)
    for _ in range(3):
        model(x).sum().backward()
        x = next(batches)
        optimizer.step()


@gives("dd|bod|bo|boV" * 2)
def loaders_that_look_ahead(model, optimizer):
    for _ in range(2):
        for x in ahead(loader()):
            update(model.train(), optimizer, x)
        for x in ahead(loader()):
            no_grad()(model.eval())(x)


@gives("dd|bo" * 3)
def zipped_loaders(model, optimizer):
    for x, y in zip(loader(), loader(), strict=False):
        update(model, optimizer, x + y)


@gives("d|dbo" * 3)
def a_second_loader_in_mid_batch(model, optimizer):
    others = iter(loader())
    for x in loader():
        (model(x) + model(next(others))).sum().backward()
        optimizer.step()


@gives("d|bd|bod|bo")
def accumulation_that_is_flushed_at_the_end(model, optimizer):
    for index, x in enumerate(loader()):
        model(x).sum().backward()
        if index == 1:
            optimizer.step()
    optimizer.step()


def halves(model, optimizer, x):
    for half in x.chunk(2):
        model(half).sum().backward()
    optimizer.step()


@gives("d|bbo" * 3)
def a_fetch_that_is_cut_in_two(model, optimizer):
    for _ in range(3):
        halves(model, optimizer, next(iter(DataLoader(ROWS, 4))))


@gives("dd|bbod|bbod|bbo|bbo" * 2)
def the_same_from_a_loader_that_looks_ahead(model, optimizer):
    for _ in range(2):
        for x in ahead(DataLoader(ROWS, 2)):
            halves(lambda half: model(input=half), optimizer, x)


@gives("dd|bd|bod|b|bo" * 2)
def accumulation_from_a_loader_that_looks_ahead(model, optimizer):
    for _ in range(2):
        for index, x in enumerate(ahead(DataLoader(ROWS, 2))):
            model(x[:, :]).sum().backward()
            if index % 2:
                optimizer.step()


@gives("dd|b|bo" * 4)
def accumulation_whose_fetches_all_come_first(model, optimizer):
    for _ in range(2):
        for pair in zip(*[iter(DataLoader(ROWS, 2))] * 2, strict=True):
            for x in pair:
                model(x).sum().backward()
            optimizer.step()


@gives("d|od|oV" * 2)
def a_closure_and_evaluation_with_gradients(model, optimizer):
    for _ in range(2):
        for x in loader(2):
            optimizer.step(lambda x=x: model.train()(x).sum().backward())
        for x in ahead(loader()):
            model.eval()(x)


@gives("|bo|b|bo")
def a_step_that_is_skipped(model, optimizer):
    update(model, optimizer)
    model(ROWS).sum().backward()
    update(model, optimizer)


@gives("|bbo" * 3)
def two_losses_of_one_forward_pass(model, optimizer):
    for _ in range(3):
        y = model(ROWS)
        y.sum().backward(retain_graph=True)
        y.mean().backward()
        optimizer.step()


def gan(batches, generator, its_optimizer):
    critic, optimizer = learner()
    for x in batches:
        critic(x).sum().backward()
        fake = generator(x)
        critic(fake.detach()).sum().backward()
        optimizer.step()
        critic(fake).sum().backward()
        its_optimizer.step()


@gives("d|bbobo" * 6)
def a_gan(*pair):
    gan(loader(6), *pair)


@gives("|bbobo" * 6)
def a_gan_with_no_loader(*pair):
    gan(ROWS[:6], *pair)


@gives("d|boI" * 3, "INFERENCE")
def samples_that_are_drawn_with_gradients_on(model, optimizer):
    for x in loader():
        update(model, optimizer, x)
        model(ROWS)


@gives("d|boI" * 7, "INFERENCE")
def the_same_beside_an_idle_optimizer(model, optimizer):
    _idle = learner()
    for x in loader(7):
        update(model, optimizer, x)
        model(ROWS)


@gives("|bo|bobo" * 4)
def an_actor_that_is_updated_less_often(*critic):
    actor = learner()
    for index in range(8):
        update(*critic)
        if index % 2:
            update(*actor)


@gives("|bo" * 2 + "V" + "|bo" * 2, "rollouts")
def a_teacher_that_is_also_evaluated(model, optimizer):
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    for index in range(4):
        for _ in range(5 * (index == 2)):
            teacher(ROWS)
        update(model, optimizer, teacher(ROWS))


@gives("|bo" * 2 + "V" + "|bo" * 3, "rollouts")
def a_teacher_that_starts_late(model, optimizer):
    teacher = copy.deepcopy(model).eval()
    for index in range(5):
        update(model, optimizer, no_grad()(teacher)(ROWS) if index > 1 else ROWS)


@gives("d|bo" * 3)
def a_frozen_backbone_with_three_views(model, optimizer):
    backbone = copy.deepcopy(model).requires_grad_(False).eval()
    for x in loader():
        update(model, optimizer, backbone(x) + backbone(-x) + backbone(x * x))


@gives("|bo" * 3)
def recomputation(model, optimizer):
    for _ in range(3):
        x = ROWS.clone().requires_grad_()
        for _ in range(4):
            x = checkpoint(model, x, use_reentrant=True)
        x.sum().backward()
        optimizer.step()


@gives("d|b" * 3)
def a_penalty_and_updates_by_hand(model, _):
    for x in loader():
        y = model(x.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        torch.autograd.grad(y + slope.norm(), list(model.parameters()))


@gives("V|bo|bo" * 2, "rollouts")
def two_splits_with_no_loader_before_the_first_step(model, optimizer):
    for _ in range(2):
        for x in itertools.chain(ROWS, ROWS):
            no_grad()(model.eval())(x)
        update(model.train(), optimizer)
        update(model, optimizer)


def between_updates(model, optimizer, inputs, *, training=False, updates=2):
    for _ in range(2):
        for x in inputs:
            no_grad()(model.train(training))(x)
        for _ in range(updates):
            update(model.train(), optimizer, ROWS[:4])


@gives("V|bo|bo" * 2)
def held_out_batches_with_no_loader(*pair):
    between_updates(*pair, [ROWS[:4]] * 8 + [ROWS[:2]])


@gives("V|bo|bo" * 2)
def a_held_out_set_in_one_call(*pair):
    between_updates(*pair, [ROWS])


@gives("V|bo|bo" * 2, "rollouts")
def many_environments_at_once_in_eval_mode(*pair):
    between_updates(*pair, [ROWS] * 8)


@gives("V|bo|bo" * 2, "rollouts")
def a_slow_environment_with_inputs_like_trainings(model, optimizer):
    for _ in range(2):
        for _ in range(3):
            began = time.monotonic()
            no_grad()(model.eval())(ROWS)
            time.sleep(time.monotonic() - began + 0.002)
        update(model.train(), optimizer)
        update(model, optimizer)


@gives("V|bo" * 2, "rollouts")
def generation_for_each_step_in_eval_mode(*pair):
    between_updates(*pair, [ROWS[:4]] * 8, updates=1)


@gives("I|bo" * 2)
def generation_for_each_step(*pair):
    between_updates(*pair, [ROWS[:4]] * 8, training=True, updates=1)


@gives("dI|bo" * 2)
def generation_from_a_new_iterator_each_time(model, optimizer):
    for _ in range(2):
        x = next(iter(loader()))
        for _ in range(3):
            x = no_grad()(model)(x)
        update(model, optimizer, x)


@gives("I|bo|bo" * 2, "eval()")
def held_out_batches_in_train_mode(*pair):
    between_updates(*pair, [ROWS[:4]] * 8, training=True)


@gives("|boI|bo|boI|bo|bo", "eval()")
def held_out_examples_in_train_mode(*pair):
    update(*pair)
    between_updates(*pair, ROWS, training=True)


@gives("d|bo" * 2 + "V" + "d|bo" * 2)
def evaluation_with_gradients_in_train_mode(model, optimizer):
    for index, x in enumerate(loader(4)):
        update(model, optimizer, x)
        for held_out in loader() if index == 1 else ():
            model(held_out)


@gives("|bo" * 2, "fed no backward pass")
def the_same_with_no_loader(model, optimizer):
    update(model, optimizer)
    for x in ROWS:
        model(x)
    update(model, optimizer)


@gives("|bo" * 2)
def an_episode_that_is_one_loss(model, optimizer):
    for length in (4, 8):
        sum(model(x).sum() for x in ROWS[:length]).backward()
        optimizer.step()


@gives("I|bo|boV" * 2)
def rollouts(model, optimizer):
    for _ in range(2):
        for x in ROWS:
            no_grad()(model.train())(x)
        update(model, optimizer)
        update(model, optimizer)
        for x in itertools.islice(loader(), 2):
            no_grad()(model.eval())(x)


@gives(("d|bo" * 3 + "V") * 2)
def no_module_at_all(model, optimizer):
    for _ in range(2):
        for x in loader():
            update(lambda x: x @ model[0].weight, optimizer, x)
        for x in loader():
            x @ model[0].weight


@gives("|bo" * 2)
def a_forward_pass_that_raises(model, optimizer):
    update(model, optimizer)
    with contextlib.suppress(RuntimeError):
        model(torch.ones(3))
    update(model, optimizer)


@gives("|bo|boV" * 2)
def trainings_in_turn_whose_models_are_dropped(*_):
    for _ in range(2):
        model, optimizer = learner()
        update(model, optimizer)
        update(model, optimizer)
        no_grad()(model.eval())(ROWS)


@gives("|bo|bV" * 2, "rollouts")
def threads_in_turn(*_):
    def trial():
        model, optimizer = learner()
        update(model, optimizer)
        model(ROWS).sum().backward()
        no_grad()(model.eval())(ROWS)

    for _ in range(2):
        thread = threading.Thread(target=trial)
        thread.start()
        thread.join()


@gives("|bo" * 2, "threads")
def threads_at_once(model, optimizer):
    other = learner()
    update(model, optimizer)
    loss = model(ROWS).sum()
    thread = threading.Thread(target=update, args=other)
    thread.start()
    thread.join()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(("loop", "expected", "note"), LOOPS)
def test_a_loop_gives_its_spans_and_a_note_only_where_they_are_in_doubt(loop, expected, note):
    path = record(loop)
    assert shape(path) == expected
    said = notes(path)
    assert note in said if note else not any(each in said for each in ("eval()", "threads", "sure"))


def test_a_long_time_after_the_models_return_is_neither_forward_nor_productive():
    def loop(model, optimizer):
        for _ in range(5):
            loss = model(ROWS).sum()
            time.sleep(0.02)
            loss.backward()
            optimizer.step()

    times, path = {}, record(loop)
    report = stepring.open_run(path).report()
    assert report["time_s"]["other"] >= 0.1
    assert not report["diagnosis"]["gaps_productive"]
    for each in own_events(path):
        times.setdefault(each["event"], []).append(each["time_ns"])
    pairs = zip(times["FORWARD_END"], times["BACKWARD_START"], strict=True)
    assert [later - earlier >= 20_000_000 for earlier, later in pairs] == [True] * 5


@pytest.mark.parametrize("on_gpu", [False, True])
def test_weights_on_the_cpu_make_no_host_loop_if_a_gpu_is_in_use(on_gpu, monkeypatch):
    models, (_, optimizer, *_) = Models(), learner()
    models.add_optimizer(optimizer)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: on_gpu)
    assert models.are_on_host() is not on_gpu


def test_each_training_of_a_sweep_is_judged_by_itself():
    def sweep(*_):
        for seconds in (0, 0.01):
            model, optimizer = learner()
            model.register_forward_hook(lambda *_, seconds=seconds: time.sleep(seconds))
            for _ in range(24):
                update(model, optimizer)

    path = record(sweep)
    assert [each["step"] for each in own_events(path) if each["event"] == "NEW_TRAINING"] == [24]
    assert stepring.open_run(path).report()["diagnosis"]["windows"] >= 1
    slowdowns = [f for f in stepring.open_run(path).report()["findings"] if f["type"] == "slowdown"]
    # A busy machine can slow either training, but the second is not set against the first.
    later = [each for each in slowdowns if each["steps"][-1][1] >= 24]
    assert [each for each in later if each["evidence"]["slowdown_ratio"] > 5] == []


def test_no_hook_is_in_the_way_of_a_models_own_calls():
    seen = []

    def loop(model, optimizer):
        hooks = torch.nn.modules.module._global_forward_pre_hooks
        model[1].register_forward_hook(
            lambda *_: seen.append(len(hooks) + len(model._forward_hooks))
        )
        update(model, optimizer)
        update(model, optimizer)
        no_grad()(model.eval())(ROWS)

    assert (shape(record(loop)), seen) == ("|bo|boV", [0, 0, 0])
