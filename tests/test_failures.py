"""What is left when a run fails: its judge, its disk, its numbers, or the flags that it was given."""

import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch

from dschat.utils.engine.trained import Trained
from dschat.utils.errors import Diverged, RunError, UserError
from dschat.utils.rl.rewards import calling, functions
from dschat.utils.rl.samples import Sample
from dschat.utils.runtime.checkpoints import list_checkpoints

LENGTHS = "return [len(answer) for answer in answers]"


def steps_saved(folder):
    return [checkpoint.step for checkpoint in list_checkpoints(folder)]


def results(folder):
    return [{k: v for k, v in row.items() if not k.endswith(("_s", "_gib"))} for row in tiny.metrics(folder)]


@pytest.fixture
def judged(rlhf):
    """Rounds that outlive their update, a value head, an average and evaluations."""
    own = {"critic_model_name_or_path": None, "critic_learning_rate": None, "ppo_epochs": 2, "enable_ema": True}
    return rlhf | own | {"max_steps": 4, "eval_steps": 2, "eval_prompts": 4, "save_rollouts": True, "resume": True}


@pytest.mark.parametrize(
    ("call", "fault", "message", "saved"),
    [
        (3, "raise OSError('HTTP 503')", "raised OSError: HTTP 503", 2),  # in the evaluation after update 2
        (4, "exit()", r"called exit\(\)", 2),  # in update 3
        (5, "os._exit(0)", "ended its worker with status 0", 4),  # in the last evaluation
    ],
)
def test_a_failing_function_costs_no_finished_update(tmp_path, judged, function, call, fault, message, saved):
    tiny.run("rlhf", **judged, reward_function=function(LENGTHS), output_dir=tmp_path / "whole")
    faulty = function(f"if len(calls) == {call}: {fault}\n    {LENGTHS}")
    with pytest.raises(UserError, match=f"(?s){message}.*--resume to go on from the checkpoint of update {saved}"):
        tiny.run("rlhf", **judged, reward_function=faulty, output_dir=tmp_path / "cut")
    assert steps_saved(tmp_path / "cut") == [saved] and not (tmp_path / "cut/actor").exists()
    tiny.run("rlhf", **judged, reward_function=function(LENGTHS), output_dir=tmp_path / "cut")
    for role in ("actor", "actor_ema", "critic"):
        tiny.assert_same_weights(tmp_path / "whole" / role, tmp_path / "cut" / role)
    assert results(tmp_path / "whole") == results(tmp_path / "cut")
    assert (tmp_path / "whole/rollouts.jsonl").read_bytes() == (tmp_path / "cut/rollouts.jsonl").read_bytes()


@pytest.mark.parametrize(("method", "saved"), [("backward", [2]), ("step", [])])
def test_an_error_in_training_saves_unless_the_weights_have_begun_to_move(
    tmp_path, supervised, monkeypatch, method, saved
):
    flags, original = supervised | {"max_steps": 4, "zero_stage": 3, "resume": True}, getattr(Trained, method)
    tiny.run("sft", **flags, output_dir=tmp_path / "whole")

    def failing(self, *arguments, **options):
        is_third = self.updates_applied == 2
        original(self, *arguments, **options)
        if is_third:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="(?s)ran out of memory.*checkpoint"):
        patch.setattr(Trained, method, failing)
        tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    assert steps_saved(tmp_path / "cut") == saved
    tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_failed_write_of_the_metrics_is_named_and_loses_nothing(tmp_path, rlhf, function):
    file, flags = tmp_path / "out/metrics.jsonl", rlhf | {"output_dir": tmp_path / "out", "resume": True}
    with pytest.raises(RunError, match="(?s)metrics.jsonl cannot be written: No space left.*update 1"):
        tiny.run("rlhf", **flags, reward_function=function(f"os.symlink('/dev/full', '{file}'); {LENGTHS}"))
    file.unlink()
    tiny.run("rlhf", **flags, reward_function=function(LENGTHS))
    assert tiny.metrics(tmp_path / "out", "step") == [1, 2]


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_a_bad_score_counts_once_however_often_its_sample_is_reused(tmp_path, rlhf, function, estimator):
    flags = {"ppo_epochs": 5, "max_steps": 10, "samples_per_prompt": 2, "advantage_estimator": estimator}
    flags |= {"per_device_generation_batch_size": 4, "critic_learning_rate": None, "output_dir": tmp_path}
    body = "return [float('inf') if len(calls) == 2 and n == 3 else len(a) for n, a in enumerate(answers)]"
    tiny.run("rlhf", **rlhf | flags, reward_function=function(body))
    assert tiny.metrics(tmp_path, "skipped_updates") == [0] * 5 + [1] * 5
    assert [norm is None for norm in tiny.metrics(tmp_path, "grad_norm")] == [False] * 5 + [True] + [False] * 4


@pytest.mark.parametrize(
    ("score", "message"),
    [("inf", "5 updates in a row had a non-finite reward"), ("nan", "No answer has had a score in 5 rollout")],
)
def test_a_judge_that_stops_judging_stops_the_run_with_a_checkpoint(tmp_path, rlhf, function, score, message):
    body = f"return [float('{score}') if len(calls) > 1 else len(answer) for answer in answers]"
    flags = {"max_steps": 30, "critic_model_name_or_path": None, "ppo_epochs": 2}
    with pytest.raises(RunError, match=f"(?s){message}.*update 11"):
        tiny.run("rlhf", **rlhf | flags, reward_function=function(body), output_dir=tmp_path)
    assert steps_saved(tmp_path) == [11]


def test_a_short_run_that_has_scored_nothing_is_no_success(tmp_path, rlhf, function):
    flags = {"critic_model_name_or_path": None, "reward_function": function("return [None] * len(answers)")}
    with pytest.raises(UserError, match="No answer has had a score in 2 rollout"):
        tiny.run("rlhf", **rlhf | flags, output_dir=tmp_path)


@pytest.mark.parametrize(("steps", "error", "saved"), [(1, RunError, [1]), (3, Diverged, []), (9, Diverged, [])])
def test_a_diverged_run_is_no_success_and_resuming_does_not_make_it_one(tmp_path, supervised, steps, error, saved):
    flags = supervised | {"learning_rate": 1e25, "max_steps": steps, "output_dir": tmp_path, "resume": True}
    for _ in range(2):
        with pytest.raises(error, match="diverged"):
            tiny.run("sft", **flags)
        assert steps_saved(tmp_path) == saved and not list(tmp_path.glob("*.safetensors"))


def test_checkpoints_of_a_run_that_may_have_diverged_displace_no_others(tmp_path, supervised):
    flags = supervised | {"save_steps": 1, "output_dir": tmp_path, "resume": True}
    tiny.run("sft", **flags)
    with pytest.raises(Diverged):
        tiny.run("sft", **flags | {"max_steps": 20, "learning_rate": 1e25})
    assert steps_saved(tmp_path)[:3] == [1, 2, 3]


def scores_of(name, answers, **settings):
    samples = [Sample([1, 2], [1], True, index // 2, answer_text=answer) for index, answer in enumerate(answers)]
    marks = functions.RewardFunctions([name], **{"timeout": 20} | settings).start(samples)()
    return [mark["score"] for (mark,) in marks]


def test_workers_call_in_a_main_thread_and_get_whole_groups(function):
    name = function("import signal; signal.alarm(0); signal.signal(14, print); return [os.getpid()] * len(answers)")
    first, second, *rest = scores_of(name, "abcdef", workers=2)
    assert first == second and len(set(rest)) == 1 and len({first, rest[0], os.getpid()}) == 3
    with pytest.raises(UserError, match="main thread.*With --reward_workers 1"):
        scores_of(name, "ab")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("9 ** 9 ** len(answers[0] * 9)", "took longer than --reward_timeout 0.5 s on most answers"),
        ("os._exit(0)", "ended its worker with status 0"),
        ("import ctypes; ctypes.string_at(0)", "ended its worker with status -11"),
    ],
)
def test_a_worker_that_hangs_or_dies_is_named_and_replaced(tmp_path, function, monkeypatch, fault, message):
    monkeypatch.setattr(calling, "FIRST_PAUSE_S", 0)
    with pytest.raises(UserError, match=message):
        scores_of(function(fault), "ab", workers=1, timeout=0.5)
    once = f"if not os.path.exists('{tmp_path}/met'): open('{tmp_path}/met', 'w'); {fault}\n    {LENGTHS}"
    assert scores_of(function(once), ["a", "bb"], workers=1, timeout=1, retries=1) == [1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_exits_as_it_is_imported_is_named(tmp_path, workers):
    (tmp_path / "f.py").write_text("exit()")
    with pytest.raises(UserError, match="importing .*f.py raised SystemExit"):
        scores_of(f"{tmp_path}/f.py:reward", "a", workers=workers)


@pytest.fixture
def judge():
    """A local HTTP judge. Below /flaky it fails one call in five, and hangs one in twenty."""
    calls, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answers = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls.extend([self.path] * (is_flaky := self.path == "/flaky"))
            if is_flaky and len(calls) % 20 == 7:
                done.wait()
            elif is_flaky and len(calls) % 5 == 0:
                self.send_error(503)
            else:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(list(map(len, answers))).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", calls
        done.set()
        server.shutdown()


def test_50_updates_with_a_flaky_judge_equal_those_with_a_healthy_one(tmp_path, rlhf, function, judge, monkeypatch):
    monkeypatch.setattr(calling, "FIRST_PAUSE_S", 0.01)
    flags = rlhf | {"critic_model_name_or_path": None, "max_steps": 50, "max_answer_seq_len": 3, "kl_ctl": 0}
    for name, path, workers in (("healthy", "healthy", 0), ("thread", "flaky", 0), ("workers", "flaky", 1)):
        body = (
            "import json, urllib.request as web\n    return json.load(web.build_opener(web.ProxyHandler({}))"
            f".open('{judge[0]}/{path}', json.dumps(answers).encode()))"
        )
        own = {"reward_function": function(body), "reward_workers": workers, "output_dir": tmp_path / name}
        tiny.run("rlhf", **flags | own, reward_retries=3, reward_timeout=0.7)
        tiny.assert_same_weights(tmp_path / "healthy/actor", tmp_path / name / "actor")
    assert len(judge[1]) > 130


def test_no_call_in_a_thread_can_hang_the_job(tmp_path, rlhf, function, start_script):
    """Side by side, since each mostly waits."""
    pool = "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(time.sleep, 999).result()"
    frozen = "9 ** 9 ** (9 + 0 * len(calls))"
    cases = {  # the fault, its time-out, a signal, the exit status, the message and the checkpoints
        "pool": (pool, 0.3, None, 2, "took longer than --reward_timeout 0.3 s", [1]),
        "signal": (pool, 999, signal.SIGTERM, 143, "Stopped by SIGTERM during update 2 of 2. Pass --resume", [1]),
        "frozen": (frozen, 1, None, -9, "holds Python's global lock", []),
        "frozen_signal": (frozen, 999, signal.SIGTERM, -9, "Pass --reward_workers 1", []),
    }
    processes = {}
    for name, (fault, timeout, *_) in cases.items():
        body = f"if len(calls) >= 2: open('{tmp_path}/{name}.met', 'w'); {fault}\n    {LENGTHS}"
        flags = {"reward_function": function(body, name), "reward_timeout": timeout, "output_dir": tmp_path / name}
        flags |= {"status_file": tmp_path / name / "status", "stall_timeout": "inf", "reward_workers": 0}
        processes[name] = start_script("dschat.py", "rlhf", *tiny.argv(**rlhf | flags))
    for name, process in processes.items():
        while not (tmp_path / f"{name}.met").exists():
            assert process.poll() is None, process.stderr
            time.sleep(0.1)
        if cases[name][2]:
            process.send_signal(cases[name][2])
    for name, (*_, status, message, saved) in cases.items():
        found, errors = processes[name].wait(100), processes[name].stderr
        assert found == status and message in errors and "Traceback" not in errors, errors
        assert message in tiny.fixture_json(tmp_path / name / "status")["message"]
        assert steps_saved(tmp_path / name) == saved


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", {"data_encoding": "hex"}, "hex is no known encoding of text"),
        ("sft", {"enable_tensorboard": True, "tensorboard_path": __file__}, "--tensorboard_path .* cannot be a folder"),
        ("sft", {"prompt_template": "Question:"}, "has no field"),
        ("sft", {"data_path": ""}, "--data_path has an empty name"),
        ("sft", {"sft_only_data_path": ""}, "--sft_only_data_path has an empty name"),
        ("sft", {"per_device_train_batch_size": 10**9}, "makes a batch of 1,000,000,000"),
        ("rlhf", {"per_device_generation_batch_size": 10**9}, "makes a batch of 1,000,000,000"),
        ("rlhf", {"gradient_accumulation_steps": 10**9}, "may be at most"),
        ("rlhf", {"keep_best": True, "output_dir": "unused"}, "add --eval_steps"),
    ],
)
def test_a_bad_flag_is_refused_by_its_cause(supervised, rlhf, command, flags, message):
    with pytest.raises(UserError, match=message):
        tiny.run(command, **(rlhf if command == "rlhf" else supervised) | flags)


def test_flags_that_probably_do_not_do_what_was_meant_are_told(tmp_path, supervised, rlhf, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tiny.run("sft", **supervised | {"per_device_train_batch_size": 50}, output_dir="~/x", dropout=0.1)
    assert (tmp_path / "home/x/config.json").exists() and not (tmp_path / "~").exists()
    tiny.run("rlhf", **rlhf, critic_warmup_steps=2)
    many = {"eval_data_path": tiny.write_jsonl(tmp_path / "e.jsonl", tiny.pairs(502)), "max_steps": 1}
    tiny.run("rlhf", **rlhf | many | {"max_answer_seq_len": 1}, eval_steps=1)
    out = capsys.readouterr().out
    assert "Warning: One update takes 50 rows, and the data has only 24" in out
    assert out.count("trains with dropout, so its result depends on the ranks") == 1
    assert "Warning: --critic_warmup_steps 2 takes all 2 updates" in out
    assert out.count("Warning: --eval_data_path is not used without --eval_steps") == 1
    assert "Warning: Evaluation uses 500 of the 502 held-out prompts" in out

    (tmp_path / "home/x/run.json").write_text("")
    with pytest.raises(UserError, match="run.json is empty or damaged"):
        tiny.run("report", "~/x")
