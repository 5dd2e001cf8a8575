"""Plain PyTorch loops, instrumented with no change to them."""

import copy
import dataclasses
import gc
import inspect
import os
import pickle
import signal
import sys
import warnings
import weakref
from collections import Counter

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import stepring
from stepring.adapters.torch._hooks import Hooks
from support import lightning_job as job
from support.journal import PAUSES, own_events, spans
from support.processes import run_command, torchrun, warnings_in, write_script

RUN = (sys.executable, "-m", "stepring", "run", "--")
PHASES = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
ROWS = torch.arange(16.0).reshape(8, 2) / 16


@pytest.fixture
def recorder(pauses):
    with stepring.start(auto_instrument=True) as recorder:
        yield recorder


def counts(recorder):
    recorder.close()
    found = spans(recorder.path)
    assert not [span for span in found if span[2] == "aborted"]
    return Counter(name for name, _, status in found if status == "ok" and name not in PAUSES)


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer, batches=None, every=1):
    for index, batch in enumerate(DataLoader(ROWS, 2) if batches is None else batches, 1):
        torch.nn.MSELoss()(model(batch), batch).backward()
        if index % every == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("with_loader", [False, True])
def test_evaluation_is_validation_and_takes_no_step(recorder, grad, with_loader):
    model, optimizer = new_model()
    batches = DataLoader(ROWS, 2) if with_loader else ROWS.split(2)
    for _ in range(2):
        train(model.train(), optimizer, batches, every=2)
        with torch.set_grad_enabled(grad):
            for batch in batches:
                model.eval()(batch)
        pickle.dumps(copy.deepcopy(model))
        torch.save(model, "model.pt")
    expected = Counter(BATCH=8, FORWARD=8, BACKWARD=8, OPTIMIZER=4, VALIDATION=2, CHECKPOINT=2)
    assert counts(recorder) == expected + Counter(DATA=8 * with_loader)
    assert [step for name, step, _ in spans(recorder.path) if name == "BATCH"] == list(range(8))


def test_recording_goes_on_after_a_step_that_raised(recorder):
    model, optimizer = new_model()
    model(ROWS).sum().backward()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, ROWS.split(2))
    recorder.close()
    batches = [status for name, _, status in spans(recorder.path) if name == "BATCH"]
    assert batches == ["aborted", *["ok"] * 4]


def test_a_plain_loop_after_an_adapters_fit_is_recorded(recorder):
    job.trainer().fit(job.Model(), job.loader(1))
    train(*new_model())
    assert counts(recorder)["BATCH"] == 5


def test_two_optimizers_share_a_batch(recorder):
    pairs = [new_model(), new_model()]
    for batch in DataLoader(ROWS, 2):
        for model, optimizer in pairs:
            model(batch).sum().backward()
            optimizer.step()
    assert counts(recorder) == Counter(DATA=4, BATCH=4, FORWARD=8, BACKWARD=8, OPTIMIZER=8)


def test_a_script_that_records_its_own_batches_is_left_to(recorder):
    model, optimizer = new_model()
    for batch in recorder.iterate(DataLoader(ROWS, 2)):
        with recorder.span("BATCH"):
            train(model, optimizer, [batch])
    assert counts(recorder) == Counter(DATA=4, BATCH=4)


def test_a_scripts_other_spans_are_neither_doubled_nor_cut(recorder):
    model, optimizer = new_model()
    for batch in recorder.iterate(DataLoader(ROWS, 2)):
        with recorder.span("MODEL"):
            loss = model(batch).sum()
        loss.backward()
        optimizer.step()
    with recorder.checkpoint():
        torch.save(model, "model.pt")
    assert counts(recorder) == Counter(dict.fromkeys((*PHASES, "MODEL"), 4), CHECKPOINT=1)


@pytest.mark.parametrize("how", ["module", "function"])
def test_a_compiled_model_is_one_graph(recorder, how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, optimizer = new_model()
    target = model if how == "module" else lambda batch: model(batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        train(torch.compile(target, backend=backend, fullgraph=True), optimizer)
    assert len(graphs) == 1
    assert counts(recorder) == Counter(dict.fromkeys(PHASES, 4))


def test_what_a_hook_runs_at_a_graph_break_is_not_compiled(recorder, monkeypatch):
    files, compile_frame = set(), torch._dynamo.convert_frame._compile

    def note(code, *args, **kwargs):
        files.add(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", note)
    torch.compiler.reset()
    model, optimizer = new_model()
    for batch in DataLoader(ROWS, 2):
        torch.compile(step, backend="eager")(batch)
    assert __file__ in files
    assert not [each for each in files if each.startswith(os.path.dirname(stepring.__file__))]
    assert counts(recorder)["BACKWARD"] == 4


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_inside_a_fetch_is_part_of_it_and_finds_no_hook(recorder, compiled):
    transform, seen = torch.nn.Linear(2, 2).requires_grad_(False), []
    transform = torch.compile(transform, backend="eager") if compiled else transform

    def collate(rows):
        batch = transform(torch.stack(rows))
        seen.append(len(torch.nn.modules.module._global_forward_pre_hooks))
        return batch

    train(*new_model(), DataLoader(ROWS, 2, collate_fn=collate))
    assert (seen, counts(recorder)) == ([0] * 4, Counter(dict.fromkeys(PHASES, 4)))


@pytest.mark.parametrize("every_frame", [False, True])
def test_a_trace_function_sees_what_it_would_and_we_do_too(recorder, every_frame):
    returns, earlier = Counter(), sys.gettrace()

    def trace(frame, event, argument):
        returns[frame.f_code.co_qualname] += event == "return"
        return trace if every_frame else None

    model, optimizer = new_model()
    sys.settrace(trace)
    try:
        train(model, optimizer)
    finally:
        sys.settrace(earlier)
    assert returns["Optimizer.profile_hook_step.<locals>.wrapper"] == 4 * every_frame
    assert counts(recorder) == Counter(dict.fromkeys(PHASES, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
def test_a_trained_model_is_traced_and_exported_as_without_us(recorder, capsys):
    model, optimizer = new_model()
    train(model, optimizer)
    expected = model.eval()(ROWS)
    assert torch.jit.trace(model, ROWS)(ROWS).equal(expected)
    assert torch.export.export(model, (ROWS,), strict=True).module()(ROWS).equal(expected)
    train(model.train(), optimizer)
    assert counts(recorder)["FORWARD"] == 8
    assert warnings_in(capsys.readouterr().err) == []


def test_a_step_that_ran_out_of_memory_keeps_no_weights_alive(recorder):
    def closure():
        raise torch.OutOfMemoryError

    model, optimizer = new_model()
    weights = weakref.ref(model[0].weight)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step(closure)
    del model, optimizer
    gc.collect()
    assert weights() is None


def test_nothing_is_recorded_once_the_recorder_has_closed(recorder):
    train(*new_model())
    before = counts(recorder)
    train(*new_model())
    assert (counts(recorder), len(os.listdir("stepring-runs"))) == (before, 1)


def test_an_optimizer_that_cannot_be_hashed_is_followed(recorder, capsys):
    @dataclasses.dataclass(init=False)
    class Unhashable(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        def step(self):
            pass

    model = torch.nn.Linear(2, 2)
    train(model, Unhashable(model.parameters()))
    assert counts(recorder) == Counter(dict.fromkeys(PHASES, 4))
    assert warnings_in(capsys.readouterr().err) == []


@pytest.fixture
def on_signal():
    earlier = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, earlier)


def test_a_signal_handler_can_save_while_an_event_is_being_recorded(monkeypatch, on_signal):
    def is_initialized():
        if sys._getframe(1).f_globals["__name__"].endswith("._device_timer"):
            signal.raise_signal(signal.SIGUSR1)
        return False

    model, optimizer = new_model()
    on_signal(lambda: torch.save(model, f"{len(os.listdir())}.pt"))
    monkeypatch.setattr(torch.cuda, "is_initialized", is_initialized)
    with stepring.start(auto_instrument=True, device_timing=True) as recorder:
        train(model, optimizer)
    assert len([name for name in os.listdir() if name.endswith(".pt")]) == 4
    assert counts(recorder) == Counter(dict.fromkeys((*PHASES, "CHECKPOINT"), 4))


def test_what_a_signal_handler_raises_inside_a_hook_is_the_programs(recorder, on_signal):
    class Interrupted(torch.nn.Identity):
        def parameters(self):  # which only our hook calls
            signal.raise_signal(signal.SIGUSR1)

    model, optimizer = new_model()
    on_signal(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Interrupted()(ROWS)
    train(model, optimizer)
    assert counts(recorder)["BATCH"] == 4


def test_a_hook_that_fails_warns_once_and_is_in_the_record_each_time(recorder, capsys):
    class Odd(torch.nn.Identity):
        def parameters(self):
            raise NotImplementedError

    pair = new_model()
    assert Odd()(Odd()(ROWS)) is ROWS
    train(*pair)
    assert counts(recorder)["BATCH"] == 4
    failures = [each for each in own_events(recorder.path) if each["event"] == "HOOK_FAILED"]
    assert [each["attributes"]["exception.type"] for each in failures] == [
        "NotImplementedError"
    ] * 2
    assert len(warnings_in(capsys.readouterr().err)) == 1


def test_a_save_by_fabric_is_one_checkpoint(recorder):
    model, optimizer = new_model()
    train(model, optimizer)
    lightning.Fabric(accelerator="cpu").save("fabric.ckpt", {"model": model})
    assert counts(recorder)["CHECKPOINT"] == 1
    saved = [each for each in own_events(recorder.path) if each["event"] == "CHECKPOINT_SAVED"]
    assert [(each["step"], each["attributes"]["path"]) for each in saved] == [(3, "fabric.ckpt")]


def test_wrapped_functions_still_pickle_and_show_their_signatures(recorder):
    for function in (torch.save, torch.autograd.backward, DataLoader.__iter__):
        assert pickle.loads(pickle.dumps(function)) is function
        assert inspect.getfullargspec(function) == inspect.getfullargspec(function.__wrapped__)


def test_the_optimizers_hooks_break_no_graph(recorder):
    model, optimizer = new_model()
    model(ROWS).sum().backward()
    torch.compiler.reset()
    hook = next(iter(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks.values()))
    step = torch.compile(lambda x: hook(None, (), {}) or x + 1, backend="eager", fullgraph=True)
    assert step(ROWS).equal(ROWS + 1)
    before = model[0].weight.clone()
    torch.compile(optimizer.step, backend="eager")()
    assert not model[0].weight.equal(before)


@pytest.mark.parametrize(
    ("module", "name", "value", "said"),
    [
        ("torch", "__version__", "2.2.2", "Upgrade to 2.3"),
        ("torch.utils.data.dataloader", "_BaseDataLoaderIter", None, "_BaseDataLoaderIter"),
        ("torch.jit", "_builtins", None, "_get_builtin_table"),
        ("torch._dynamo.variables.builder", "VariableBuilder", None, "_type_dispatch"),
    ],
)
def test_a_pytorch_that_is_too_old_or_lacks_a_name_gets_no_hook_and_one_warning(
    monkeypatch, capsys, module, name, value, said
):
    def hooked():
        optimizers = sys.modules["torch.optim.optimizer"]
        return [
            *(DataLoader.__iter__, torch.optim.Optimizer.__init__, torch.autograd.backward),
            *(torch.save, torch._dynamo.OptimizedModule.__call__),
            *optimizers._global_optimizer_pre_hooks.values(),
            *optimizers._global_optimizer_post_hooks.values(),
        ]

    before = hooked()
    monkeypatch.setattr(sys.modules[module], name, value)
    Hooks(lambda: None).attach()
    (warning,) = warnings_in(capsys.readouterr().err)
    assert said in warning
    assert hooked() == before


JOB = """
    import os, safetensors.torch, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.rand(8, 2), 2, shuffle=True, num_workers=1):
        model(batch).square().mean().backward()
        optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        torch.save(model.state_dict(), "model.pt")
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        print([each.tolist() for each in model.parameters()])
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


@pytest.mark.usefixtures("pauses", "stacks")
@pytest.mark.parametrize("ranks", [1, 2])
def test_stepring_run_gives_the_counts_and_the_same_weights(ranks):
    script = write_script(JOB)
    command = [sys.executable, script] if ranks == 1 else torchrun(script)
    result = run_command([*RUN, *command])
    assert result.stdout == run_command(command).stdout != ""
    assert "BATCH" in result.stderr

    report = stepring.open_run().report()
    assert (report["state"], report["attempts"]) == ("finished", 1)
    expected = {(rank, name): 4 for rank in range(ranks) for name in PHASES}
    found = {(row["rank"], row["name"]): row["count"] for row in report["spans"]}
    found = {key: count for key, count in found.items() if key[1] not in PAUSES}
    counts_of_comm = [found.pop((rank, "COMM"), 0) for rank in range(ranks)]
    assert counts_of_comm == [4 * (ranks > 1)] * ranks
    assert found == expected | {(0, "CHECKPOINT"): 1}
