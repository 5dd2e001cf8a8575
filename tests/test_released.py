"""What the first release offered still works. The files in golden/released were made by it."""

from pathlib import Path

from support.processes import run_script

TESTS = Path(__file__).parent
RELEASED = TESTS / "golden/released"


def test_each_public_name_is_there_and_each_pickled_object_loads(tmp_path):
    source = f"""
        import os, pickle, sys
        sys.path.append({str(TESTS)!r})
        from support.public_names import everything, stepring

        print(*everything(), sep="\\n")
        with stepring.start() as recorder, open({str(RELEASED / "objects.pickle")!r}, "rb") as file:
            saved = pickle.load(file)
            assert saved["recorder"] is recorder
            with saved["span"], saved["checkpoint"]:
                assert list(saved["iterable"]) == [1, 2]
        for name in ("keras", "lightning", "ray", "transformers", "hyperpod"):
            attachment = saved[name]._attachment
            attachment._options["dir"] = os.getcwd()
            assert attachment.open().path == saved[name].path
            attachment.close()
        assert saved["config"].exporters == ["stdout"]
    """
    result = run_script(source, env={"KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)})
    promised = set((RELEASED / "names.txt").read_text().splitlines())
    assert promised - set(result.stdout.splitlines()) == set()
