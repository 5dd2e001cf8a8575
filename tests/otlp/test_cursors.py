import pytest

from stepring.config._destinations import resolve_destinations
from stepring.otlp._cursors import CursorStore, Position

STREAM = "0123456789abcdef0123"
# Written out in full: runs on disk depend on this name and these contents.
STORED_PATH = f"export/969ae48dbefbcbc8/{STREAM}.logs.json"
STORED = '{"version": 1, "cursor": 120, "delivered": 118, "rejected": 2, "complete": true}\n'


def store(run, endpoint="http://c:4318", signal="logs", **arguments):
    destination = resolve_destinations(endpoint, None, {}, **arguments)[signal]
    return CursorStore(str(run), signal, destination)


def write(run, text):
    path = run / STORED_PATH
    path.parent.mkdir(parents=True)
    path.write_text(text)


def test_the_stored_format_does_not_change(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    assert store(run).save(STREAM, Position(120, 118, 2, True))
    assert [path for path in run.rglob("*") if path.is_file()] == [run / STORED_PATH]
    assert (run / STORED_PATH).read_text() == STORED


def test_unknown_keys_are_ignored(tmp_path):
    write(tmp_path, STORED.replace("{", '{"later": [], '))
    assert store(tmp_path).load(STREAM) == Position(120, 118, 2, True)


def test_a_cursor_belongs_to_an_endpoint_and_signal_but_not_to_credentials(tmp_path):
    write(tmp_path, STORED)
    assert store(tmp_path, "http://u:p@c:4318?k=v", headers={"a": "b"}).load(STREAM).complete
    assert store(tmp_path, "http://other:4318").load(STREAM) == Position()
    assert store(tmp_path, signal="traces").load(STREAM) == Position()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0" * 80,
        "[" * 5000,
        "[1]",
        STORED[:40],
        STORED.replace("120", "-1"),
        STORED.replace("120", "1e3"),
        STORED.replace("120", "9" * 30),
        STORED.replace("true", '"yes"'),
        STORED.replace('"version": 1', '"version": 2'),
    ],
    ids=range(10),
)
def test_a_damaged_cursor_means_from_the_start(tmp_path, text):
    write(tmp_path, text)
    assert store(tmp_path).load(STREAM) == Position()


def test_saving_does_not_bring_back_a_deleted_run(tmp_path):
    assert not store(tmp_path / "deleted").save(STREAM, Position(1))
    assert not (tmp_path / "deleted").exists()
