import gc
import threading
import time

import pytest
import torch

import stepring
from stepring.recording.pauses._dynamo import reason_without_values
from support.cuda import Cuda
from support.journal import events
from support.processes import run_script

pytestmark = pytest.mark.usefixtures("pauses")


def named(path, name):
    return [event for event in events(path) if event["event"] == name]


def attributes(path, name):
    return [event["attributes"] for event in named(path, name)]


def durations(path, name):
    table = stepring.open_run(path).spans()
    chosen = table["name"] == name
    assert set(table["status"][chosen]) <= {"ok"}
    return list(table["duration_ns"][chosen] / 1e9)


def collect_slowly(seconds, then=lambda: None):
    class Slow:
        def __del__(self):
            time.sleep(seconds)
            then()

    cycle = Slow()
    cycle.itself = cycle
    del cycle
    gc.collect(1)


@pytest.fixture
def only_asked_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_long_collection_is_a_span_even_if_a_finalizer_records(only_asked_collections):
    before = list(gc.callbacks)
    with stepring.start() as recorder, recorder.span("BATCH", 7):
        collect_slowly(0.05, lambda: recorder.emit("FINALIZED"))
    (start,) = named(recorder.path, "GC_START")
    assert (start["step"], start["attributes"]) == (7, {"generation": 1})
    assert 0.05 <= durations(recorder.path, "GC")[0] <= durations(recorder.path, "BATCH")[0]
    assert gc.callbacks == before


def test_a_thread_that_collects_before_it_records_is_no_task(only_asked_collections):
    def work():
        collect_slowly(0.01)
        recorder.emit("LATER")

    with stepring.start() as recorder:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    (later,) = named(recorder.path, "LATER")
    assert named(recorder.path, "GC_START")[0]["thread"] == later["thread"]
    assert "task" not in later


def test_a_framework_that_the_program_forbids_gives_no_warning():
    result = run_script("import sys, stepring; sys.modules['jax'] = None; stepring.start()")
    assert result.stderr == ""


def test_a_compiled_module_of_pytorchs_own_is_named():
    with stepring.start() as recorder:
        torch.compile(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2))
    assert [each["function"] for each in attributes(recorder.path, "COMPILE_START")] == ["Linear"]


def test_short_collections_are_summed(only_asked_collections):
    with stepring.start() as recorder, recorder.span("BATCH"):
        collections = 0
        while collections < 1000 or not named(recorder.path, "SHORT_GC"):
            for _ in range(1000):
                young = [[] for _ in range(300)]
                gc.collect(0)
            collections += 1000
            del young
    sums = attributes(recorder.path, "SHORT_GC")
    assert all(each["seconds"] >= 0.01 for each in sums)
    assert len(sums) < sum(each["count"] for each in sums) <= collections
    assert len(durations(recorder.path, "GC")) < collections / 10


def test_a_program_that_records_its_own_gets_no_others(only_asked_collections):
    with stepring.start() as recorder, recorder.span("GC"), recorder.span("COMPILE"):
        collect_slowly(0.01)
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    for name in ("GC_START", "COMPILE_START"):
        assert attributes(recorder.path, name) == [{}]


def test_the_option_turns_them_off():
    with stepring.start(pauses=False) as recorder:
        collect_slowly(0.01)
    assert recorder.stats()["recorded"] == 2


def test_a_recorder_stays_sound_when_every_allocation_collects():
    result = run_script(
        """
        import gc, itertools, os, threading, time, stepring
        calls = itertools.count()
        recorder = stepring.start(run="r", on_full="wait", ring_mb=1)
        def lengthen(phase, info):  # and let other threads in
            if phase == "start" and next(calls) % 100 == 0:
                time.sleep(0.002)
        gc.callbacks.append(lengthen)
        gc.set_threshold(1, 1, 1 << 30)

        def work(name):
            kept = []
            for n in range(1000):
                kept.append(recorder.span(name, n=n, text=f"{name}{n}"))  # so each is a new object
                with kept[-1]:
                    recorder.emit(f"{name}.{n % 500}", **{f"k{n % 7}": n})
        threads = [threading.Thread(target=work, args=(f"T{n}",)) for n in range(3)]
        for thread in threads:
            thread.start()
        work("BATCH")
        for thread in threads:
            thread.join()
        if os.fork() == 0:
            kept = [[] for _ in range(2000)]
            os._exit(0)
        assert os.wait()[1] == 0
        print(recorder.path)
        """
    )
    assert (result.returncode, result.stderr) == (0, "")
    path = result.stdout.strip()
    found = events(path)
    assert [each["event"] for each in found].count("PROCESS_START") == 1
    for name in ("BATCH", "T0", "T1", "T2"):
        assert len(durations(path, name)) == 1000
        expected = [{"n": n, "text": f"{name}{n}"} for n in range(1000)]
        assert attributes(path, f"{name}_START") == expected
    assert attributes(path, "T0.1") == [{"k1": 1}, {"k4": 501}]
    assert len(durations(path, "GC")) >= 20
    assert len(named(path, "GC_START")) == len(named(path, "GC_END"))


def test_torch_compiles_give_the_function_and_the_reason_after_a_reset():
    def scaled(x, word):
        return x.sin() * len(word)

    open_while_compiling = []

    def backend(graph, inputs):
        recorder.flush()
        starts, ends = (named(recorder.path, f"COMPILE_{each}") for each in ("START", "END"))
        open_while_compiling.append(len(starts) - len(ends))
        return graph

    with stepring.start() as recorder:
        torch._dynamo.reset()
        compiled = torch.compile(scaled, backend=backend, dynamic=False)
        for size, word in ((2, "secret"), (2, "secret"), (3, "secret"), (3, "hidden")):
            compiled(torch.ones(size), word)
    found = attributes(recorder.path, "COMPILE_START")
    assert {each["function"] for each in found} == {scaled.__qualname__}
    assert [(each["recompile"], each.get("reason")) for each in found] == [
        (False, None),
        (True, "tensor 'x' size mismatch at index 0. expected 2, actual 3"),
        (True, "'word' changed"),
    ]
    assert open_while_compiling == [1, 1, 1]
    assert len(durations(recorder.path, "COMPILE")) == 3


def test_a_lazy_backward_compile_is_of_its_forward_function():
    def loss(x):
        return x.sin().sum()

    with stepring.start() as recorder:
        torch.compile(loss, backend="aot_eager")(torch.ones(2, requires_grad=True)).backward()
    assert attributes(recorder.path, "COMPILE_START") == [
        {"function": loss.__qualname__, "stage": stage, "recompile": False}
        for stage in ("dynamo", "lazy_backward")
    ]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("0/1: self.scale == 0.25  # return x * 0.25", "'self.scale' changed"),
        ("0/0: len(batch['ids']) == 3", "the length of 'batch['ids']' changed"),
        ("0/0: ___check_type_id(args[0], 9433), type=<class 'int'>", "'args[0]' changed"),
        ("0/0: 2 <= x.size()[1]  # why", "tensor 'x' size at index 1 left its compiled range"),
        ("0/0: GLOBAL_STATE changed: grad_mode ", "GLOBAL_STATE changed: grad_mode"),
        ("0/0: 'secret' in words", "a guard failed"),
    ],
)
def test_a_reason_keeps_places_and_shapes_only(given, kept):
    assert reason_without_values(given) == kept


def test_jax_compiles_are_recorded_though_it_is_imported_later():
    result = run_script(
        """
        import sys, stepring
        with stepring.start() as recorder:
            assert not {"jax", "torch"} & set(sys.modules)
            import jax, numpy

            @jax.jit
            def step(x):
                return jax.numpy.tanh(x).sum()

            for size in (2, 2, 3):
                step(numpy.ones(size))
        print(recorder.path)
        """
    )
    path = result.stdout.strip()
    assert attributes(path, "COMPILE_START") == [
        {"function": "step", "stage": stage, "recompile": again}
        for again in (False, True)
        for stage in ("trace", "lower", "backend")
    ]
    assert len(durations(path, "COMPILE")) == 6


def test_allocator_retries_go_to_their_step_and_are_read_rarely(monkeypatch):
    cuda = Cuda().install(monkeypatch)
    cuda.retries = 5
    with stepring.start(collectives=False) as recorder:
        for total in (5, 7, 7, 1):  # the last is after a reset
            with recorder.span("BATCH"):
                time.sleep(0.06)
                cuda.retries = total
        began = time.monotonic()
        for _ in range(5000):
            with recorder.span("BATCH"):
                pass
        assert cuda.readings < 30 + 40 * (time.monotonic() - began)
    found = named(recorder.path, "ALLOCATOR_RETRY")
    assert [(each["step"], each["attributes"]["count"]) for each in found] == [(1, 2), (3, 1)]
    assert len(durations(recorder.path, "BATCH")) == 5004
