import json

from tests.store.samples import record, write


def test_import_reads_the_recorders_folder_into_the_local_store(cli, tmp_path):
    folder = tmp_path / "training-data-output/trajectories"
    folder.mkdir(parents=True)
    for name in "ab":
        recorded = {"trajectory": record(name), "llmCalls": []}
        (folder / f"{name}.json").write_text(json.dumps(recorded, indent=2))

    assert "2 would be imported" in cli("import", "--dry-run").out
    assert "0 ready" in cli("windows").out
    assert not (tmp_path / ".ratoon").exists()
    imported = cli("import", "--verbose")
    assert imported.code == 0
    assert "a.json:1: new" in imported.err
    again = json.loads(cli("import", "--source", folder, "--json").out)
    assert [again[name] for name in ("read", "imported", "duplicates", "rejected")] == [2, 0, 2, 0]
    assert "2 match" in cli("import", "--check").out
    assert json.loads(cli("windows", "--json").out)["windows"] == [
        {
            "window_id": "w",
            "scenario_id": None,
            "start": "2026-01-01T12:00:00+00:00",
            "ready": 2,
            "evaluation": 0,
            "left_out": {},
        }
    ]


def test_the_exit_code_says_that_some_were_refused(cli, tmp_path):
    finished = cli("import", write(tmp_path / "logs.jsonl", record("a"), record("b", finalPnL="?")))
    assert finished.code == 1
    assert "1 imported" in finished.out
    assert "logs.jsonl:2: finalPnL: must be a number" in finished.err


def test_windows_gives_reasons_and_shows_names_as_text(cli, tmp_path):
    path = write(tmp_path / "logs.jsonl", record("a", window="[/b]"), record("b", window="\x1b[2J"))
    finished = cli("windows", "--data", path)
    assert finished.code == 0
    assert "[/b]" in finished.out
    assert "\x1b" not in finished.out
    assert "--min-agents" in finished.out


def test_migrate_can_be_repeated(cli, database_url):
    assert "now at version 2" in cli("migrate", "--database-url", database_url).out
    again = json.loads(cli("migrate", "--database-url", database_url, "--json").out)
    assert (again["before"], again["after"]) == (2, 2)


def test_a_wrong_url_is_a_usage_error(cli):
    assert cli("windows", "--database-url", "logs.db").code == 2


def test_windows_lists_broken_records_in_its_json(cli, tmp_path):
    path = write(tmp_path / "logs.jsonl", record("a", finalPnL="?"))
    refused = json.loads(cli("windows", "--data", path, "--json").out)["refused"]
    assert refused == [f"{path}:1: finalPnL: must be a number"]
