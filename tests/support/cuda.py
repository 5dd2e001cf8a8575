"""A stand-in for `torch.cuda`: a queue of work that is done in real time, behind the host."""

import sys
import time
import types


class Cuda:
    def __init__(self):
        self.busy_until = 0.0
        self.capturing = False
        self.reserved = 1 << 20
        self.retries = self.readings = 0
        self.events_made = 0
        self.recorded_while_capturing = 0
        cuda = self

        class Event:
            device = types.SimpleNamespace(index=0)

            def __init__(self, enable_timing):
                cuda.events_made += 1

            def record(self):
                cuda.recorded_while_capturing += cuda.capturing
                self.at = max(cuda.busy_until, time.monotonic())

            def query(self):
                return self.at <= time.monotonic()

            def elapsed_time(self, end):
                if not (self.query() and end.query()):
                    raise RuntimeError("Both events must be completed")
                return (end.at - self.at) * 1000

        self.Event = Event

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=self))
        monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)
        return self

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.monotonic()) + seconds

    def copy_to_device(self):
        """As a copy from pageable memory does, it waits for the work before it."""
        time.sleep(max(self.busy_until - time.monotonic(), 0))

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def memory_reserved(self, device):
        return self.reserved

    def get_allocator_backend(self):
        return "native"

    def memory_stats_as_nested_dict(self, device):
        self.readings += 1
        return {"num_alloc_retries": self.retries}

    def is_current_stream_capturing(self):
        return self.capturing
