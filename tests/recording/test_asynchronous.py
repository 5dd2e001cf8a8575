"""What a signal handler or another thread raises inside our code is the program's."""

import _thread
import contextlib
import ctypes
import functools
import operator
import signal
import threading

import pytest

import stepring
from stepring.recording import guarded
from support.processes import helpers, suspend, warnings_in


class Timeout(Exception):
    pass


def function(number, frame):
    raise Timeout("late")


def forgets_its_arguments(number, frame):
    del number, frame
    raise Timeout("late")


def resets_its_signal(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Timeout("late")


class Handler:
    def __call__(self, number, frame):
        del number, frame
        raise Timeout("late")

    def once(self, number, frame, extra=None):
        signal.signal(number, signal.SIG_IGN)
        raise Timeout("late")


@pytest.fixture(autouse=True)
def restore_the_handler():
    earlier = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize(
    "handler",
    [
        *(function, forgets_its_arguments, resets_its_signal, Handler(), Handler().once),
        functools.partial(resets_its_signal, "first"),
        functools.partial(Handler()),
        functools.partial(Handler().once, extra=1),
    ],
)
def test_what_a_handler_raises_passes_the_barrier(handler, capsys):
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(Timeout):
        guarded(lambda: signal.raise_signal(signal.SIGUSR1))()
    assert warnings_in(capsys.readouterr().err) == []


@pytest.mark.parametrize(
    ("handler", "kind"),
    [(signal.default_int_handler, KeyboardInterrupt), (operator.add, TypeError)],
)
def test_what_a_handler_in_c_raises_passes_the_barrier(handler, kind):
    def hook():
        for _ in map(_thread.interrupt_main, [signal.SIGUSR1]):
            pass

    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(kind):
        guarded(hook)()


def test_what_another_thread_sends_passes_the_barrier():
    target, inside, sent = ctypes.c_ulong(threading.get_ident()), threading.Lock(), threading.Lock()

    def send():
        with inside:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(Timeout))
            sent.release()

    def hook():
        inside.release()
        sent.acquire()

    inside.acquire()
    sent.acquire()
    threading.Thread(target=send).start()
    with pytest.raises(Timeout):
        guarded(hook)()


def refuse():
    raise NotImplementedError


@pytest.mark.parametrize(
    "hook", [refuse, lambda: next(iter(())), lambda: {}[0], lambda: guarded(refuse).missing]
)
def test_a_hooks_own_error_is_still_absorbed_while_a_handler_is_installed(hook, capsys):
    signal.signal(signal.SIGUSR1, Handler())
    assert guarded(hook, default=7)() == 7
    assert len(warnings_in(capsys.readouterr().err)) == 1


@contextlib.contextmanager
def suspended(helper):
    """Or it may answer so soon that there is no wait."""
    suspend(helper)
    try:
        yield
    finally:
        helper.resume()


@pytest.mark.parametrize("during", ["start", "close"])
def test_what_a_handler_raises_during_a_wait_is_the_programs(monkeypatch, tmp_path, during):
    def interrupt_waits(*_):
        monkeypatch.setattr("select.select", lambda *_: signal.raise_signal(signal.SIGUSR1))

    signal.signal(signal.SIGUSR1, resets_its_signal)
    if during == "start":
        interrupt_waits()
    with contextlib.ExitStack() as stack, pytest.raises(Timeout), stepring.start(sample_interval=0):
        interrupt_waits(*(stack.enter_context(suspended(each)) for each in helpers(tmp_path)))
