"""The input is the Flight Recorder dumps of a few ranks, with SEPARATOR between them.

They must give a run that can be reported on, or else be refused with a ValueError.
"""

import json
import os
import pickle
import tempfile
from pathlib import Path

import stepring
from stepring.files import import_run
from support.jobs import T0

SEPARATOR = b"\n--\n"


def seeds():
    def dump(*calls):
        entries = [
            {
                "process_group": ("0", "default_pg"),
                "pg_id": 0,
                "collective_seq_id": seq,
                "p2p_seq_id": seq,
                "profiling_name": f"nccl:{name}",
                "time_created_ns": T0 + seq,
                "time_discovered_completed_ns": T0 + 9 if state == "completed" else None,
                "input_sizes": [[4]],
                "input_dtypes": ["Float"],
                "state": state,
                "timeout_ms": 60_000,
            }
            for seq, (name, state) in enumerate(calls, 1)
        ]
        status = {"0": {"last_enqueued_collective": len(calls)}}
        return {"pg_config": {"0": {"ranks": "[0, 1]"}}, "pg_status": status, "entries": entries}

    done = ("all_reduce", "completed")
    jobs = [
        (dump(done, ("broadcast", "started")), dump(done)),
        (dump(("send 0->1", "scheduled"), ("coalesced", "scheduled")), dump()),
    ]
    forms = (lambda each: pickle.dumps(each, 2), lambda each: json.dumps(each).encode())
    return [SEPARATOR.join(map(form, job)) for job in jobs for form in forms]


def run(data):
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for rank, dump in enumerate(data.split(SEPARATOR, 3)):
            paths.append(f"{folder}/trace_{rank}")
            Path(paths[-1]).write_bytes(dump)
            os.utime(paths[-1], ns=(T0, T0 + 60 * 10**9))
        try:
            counts = import_run(paths, f"{folder}/run", lambda _: None, lambda _: None)
        except ValueError as error:
            if type(error) is not ValueError:  # a library's, with no cause that a user can act on
                raise
            return
        report = stepring.open_run(f"{folder}/run").report()
        assert report["events"]["recorded"] == counts["events"]
