"""Users' text goes only where they have asked for it, and dashboards tell one run from another."""

import json
import stat
import sys
from types import SimpleNamespace

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dschat.utils.errors import UserError


def test_the_cache_is_the_users_own_and_closed_to_others(tmp_path, supervised, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "open").mkdir(0o777)
    for folder in (None, tmp_path / "open"):
        tiny.run("sft", **supervised | {"data_output_path": folder, "max_steps": 1})
    assert stat.S_IMODE((tmp_path / ".cache/dschat").stat().st_mode) == 0o700
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.arrow")] == [0o600] * 4


def test_no_file_of_a_run_holds_a_prompt_or_a_rewards_details_unasked(tmp_path, rlhf, function):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "zebra"}])
    flags = rlhf | {
        "data_path": data,
        "reward_function": function("return [{'score': 1, 'gold': 'okapi'}] * len(answers)"),
    }

    def holding(word, **more):
        tiny.run("rlhf", **flags | more, output_dir=(folder := tmp_path / f"{len(more)}"))
        tiny.run("report", folder)
        return {file.name for file in folder.rglob("*") if file.is_file() and any(w in file.read_bytes() for w in word)}

    assert holding([b"zebra", b"okapi"]) == set()
    assert holding([b"zebra"], save_rollouts=True) >= {"rollouts.jsonl", "run.json", "report.html"}


@pytest.fixture
def wandb(monkeypatch):
    """For each run: what it was started with, its steps and its exit code."""
    runs = []

    def init(**options):
        runs.append(run := SimpleNamespace(options=options, steps=[]))
        run.log = lambda row, step: run.steps.append(step)
        run.finish = lambda exit_code: setattr(run, "exit_code", exit_code)
        return run

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, Settings=dict))
    monkeypatch.setattr("dschat.utils.runtime.run.require", lambda *_: None)
    return runs


def test_wandb_gets_no_text_sees_a_failure_and_goes_on_after_a_resume(tmp_path, rlhf, function, wandb):
    flags = rlhf | {"system_prompt": "zebra", "enable_wandb": True, "output_dir": tmp_path / "out", "resume": True}
    with pytest.raises(UserError):
        tiny.run("rlhf", **flags, reward_function=function("assert len(calls) == 1; return [0] * len(answers)"))
    tiny.run("rlhf", **flags, reward_function=function("return [0] * len(answers)", "mended"))
    tiny.run("rlhf", **flags | {"resume": False})
    failed, resumed, fresh = wandb
    assert [(run.steps, run.exit_code) for run in wandb] == [([1], 1), ([2], 0), ([1, 2], 0)]
    assert failed.options["id"] == resumed.options["id"] != fresh.options["id"]
    sent = json.dumps(failed.options["config"])
    assert '"kl_ctl": 0.1' in sent and "zebra" not in sent and "/" not in sent
    assert failed.options["settings"]["console"] == "off"


@pytest.mark.parametrize("board", [None, "boards"])
def test_tensorboard_shows_one_run(tmp_path, supervised, board):
    flags = supervised | {"enable_tensorboard": True, "tensorboard_path": board and tmp_path / board}
    for steps in (3, 2):
        tiny.run("sft", **flags | {"max_steps": steps}, output_dir=tmp_path / "out")
    events = EventAccumulator(str(tmp_path / (board or "out") / "ds_tensorboard_logs/step1_model_tensorboard")).Reload()
    assert [event.step for event in events.Scalars("Train/Samples/train_loss")] == [8, 16]
