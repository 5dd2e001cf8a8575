import pytest
import torch
from torch._dynamo.testing import CompileCounter

import stepring
from support.journal import PAUSES, own_events, spans
from support.processes import run_script

pytestmark = pytest.mark.usefixtures("pauses")


def recorded(recorder):
    recorder.flush()
    names = [each["event"] for each in own_events(recorder.path)]
    assert "COMPILE_START" in names
    return [name for name in names if not name.startswith(PAUSES)]


@pytest.fixture
def recorder(pauses):
    torch.compiler.reset()
    with stepring.start() as recorder:
        yield recorder


def test_recording_calls_inside_leave_one_whole_graph_and_record_nothing(recorder):
    kept = recorder.span("KEPT")

    @recorder.span("DECORATED")
    def decorated(x):
        return x.cos()

    @recorder.span("GENERATOR")
    def twice(x):
        yield x
        yield x

    def step(x, number):
        with recorder.span("FRESH", number, size=2), kept:
            x = decorated(x.sin())
        recorder.emit("EVENT", step=recorder.step, loss=x)
        for each in recorder.iterate(list(twice(x))):
            x = x + each
        with recorder.checkpoint():
            return x

    counter = CompileCounter()
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for number in range(4):
        recorder.step = number
        result = compiled(torch.ones(2), number)
    assert (counter.frame_count, counter.op_count, recorded(recorder)) == (1, 4, [])
    assert torch.equal(result, 3 * torch.ones(2).sin().cos())


def test_a_span_around_a_compiled_function_records_each_call(recorder):
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x.sin(), backend=counter, fullgraph=True)
    decorated = recorder.span("FORWARD")(compiled)
    for _ in range(3):
        with recorder.span("BATCH"):
            decorated(torch.ones(2))
    recorder.flush()
    assert counter.frame_count == 1
    found = [each for each in spans(recorder.path) if each[0] not in PAUSES]
    assert found == [(n, s, "ok") for s in range(3) for n in ("BATCH", "FORWARD")]


def test_many_decorated_functions_do_not_share_a_recompile_limit(recorder):
    for n in range(12):
        function = recorder.span("F")(eval(f"lambda x: x + {n}"))
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(())) == n


def test_a_graph_break_of_the_programs_own_inside_a_span_adds_no_other(recorder):
    kept = recorder.span("KEPT")

    def step(x):
        with kept, recorder.span("FRESH"):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2

    counter = CompileCounter()
    assert torch.compile(step, backend=counter)(torch.zeros(())) == 2
    assert (counter.frame_count, recorded(recorder)) == (2, [])


def test_it_works_when_torch_is_imported_after_the_recorder_starts():
    result = run_script(
        """
        import sys, stepring
        recorder = stepring.start()
        kept = recorder.span("KEPT")
        assert "torch" not in sys.modules
        import torch

        @torch.compile(backend="eager", fullgraph=True)
        def step(x):
            with kept, recorder.span("FRESH"):
                return x + 1

        print(step(torch.zeros(())).item(), type(torch._dynamo.__loader__).__name__)
        """
    )
    assert (result.stdout, result.stderr) == ("1.0 SourceFileLoader\n", "")
