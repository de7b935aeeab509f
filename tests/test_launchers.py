import os
import re
import shutil
import signal
import subprocess
from contextlib import nullcontext

import pytest
import tiny
from launchers import command_of
from update_docs import flag_reference

from dschat.recipes import RECIPES
from dschat.tools import pipeline
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ranks

COMMANDS = {"step1": "sft", "step2_reward": "reward", "step2_dpo": "dpo", "step3": "rlhf"}
FLAGS = tiny.fixture_json("flags.json")
SCRIPTS = tiny.fixture_json("launchers.json")["scripts"]
STEP_1 = tiny.ROOT / "training/step1_supervised_finetuning"
LAUNCHER = "training_scripts/any_model/single_gpu/run.sh"
REQUIRED = {"rlhf": ["--actor_model_name_or_path=a", "--critic_model_name_or_path=c"]}


def parse(command, *arguments):
    return RECIPES[command][0].parse([*REQUIRED.get(command, ["--model_name_or_path=m"]), *arguments])


def grouped(argv):
    flags = {}
    for argument in argv:
        if argument.startswith("--"):
            flags[argument] = values = []
        else:
            values.append(argument)
    return flags


@pytest.mark.parametrize(("entry", "command"), COMMANDS.items())
def test_every_flag_of_the_original_parses_and_keeps_its_default_unless_the_manual_says(entry, command, monkeypatch):
    monkeypatch.setattr("dschat.utils.flags.command_line.is_script", True)
    listed = (tiny.ROOT / "docs/migration.md").read_text().partition("### Defaults that differ")[2].partition("\n#")[0]
    defaults, parser = parse(command).values(), RECIPES[command][0].parser()
    for flag in FLAGS["entry_points"][entry]["flags"]:
        name, default = flag["name"][2:], flag["default"]
        for value in flag.get("choices") or ["1"]:
            parser.parse_args(
                [
                    *REQUIRED.get(command, ["--model_name_or_path=m"]),
                    flag["name"],
                    *[value] * (flag["action"] == "store"),
                ]
            )
        if not flag["required"] and not name.startswith("deepscale") and f"`--{name}`" not in listed:
            assert defaults[name] == (tuple(default) if isinstance(default, list) else default), name
    for flag in FLAGS["legacy"]["flags"]:
        if entry in flag["entry_points"]:
            config = parse(command, flag["name"], *["3"] * (flag["action"] == "store"))
            assert getattr(config, flag["maps_to"][2:]) == flag.get("value", 3)


@pytest.mark.parametrize(
    "script", [script for script in SCRIPTS if script.get("launcher") == "deepspeed"], ids=lambda s: s["path"]
)
def test_each_launcher_yields_the_originals_arguments(script):
    for call in filter(None, (script, script.get("all_positionals_given"))):
        is_broken = "expected one argument" in call.get("parser_error", "")
        found = command_of(
            tiny.ROOT / script["path"], *(call["called_with"] or ["a", "c"] * is_broken), "--max_steps", "2"
        )
        start = found.index("main.py")
        assert found[:start] == ["deepspeed", *script["launcher_options"]]
        ours, theirs = grouped(found[start + 1 :]), grouped(call["argv"]) | {"--max_steps": ["2"]}
        filled = {name: ours[name] for name, values in theirs.items() if is_broken and not values}
        assert ours == theirs | filled
        assert RECIPES[COMMANDS[script["entry_point"]]][0].parse(found[start + 1 :]).max_steps == 2


@pytest.mark.parametrize("script", [script for script in SCRIPTS if "runs" in script], ids=lambda s: s["path"])
def test_sweeps_make_the_originals_runs_and_kill_nothing(tmp_path, script):
    sweep = shutil.copy(tiny.ROOT / script["path"], tmp_path)
    (tmp_path / "run_single.sh").write_text('echo "$@"; exit 7')
    result = tiny.shell("bash", sweep)
    assert [line.split() for line in result.stdout.splitlines()] == script["runs"] and result.returncode == 7
    assert not [path for path in tiny.ROOT.glob("training/**/*.sh") if "kill" in path.read_text()]


def fake_deepspeed(tmp_path, script):
    """Returns a PATH on which `deepspeed` is this shell script."""
    program = tmp_path / "bin/deepspeed"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o755)
    return f"{program.parent}{os.pathsep}{os.environ['PATH']}"


def test_every_step_has_the_same_helper_as_a_real_file():
    helpers = [folder / "launch.sh" for folder in tiny.ROOT.glob("training/*/training_scripts")]
    assert len(helpers) >= 4 and not any(helper.is_symlink() for helper in helpers)
    assert len({helper.read_text() for helper in helpers}) == 1, "copy the edited launch.sh to the other steps"


@pytest.mark.parametrize(
    ("copied_to", "is_absolute", "cwd"),
    [
        (None, False, "my step"),
        (None, True, "."),
        ("my step/mine.sh", False, "my step"),
        ("my step/training_scripts/a/b/c/d/mine.sh", False, "my step"),
        ("else where/training_scripts/mine.sh", True, "my step"),
    ],
)
def test_a_copy_of_a_step_or_of_one_launcher_finds_the_helper(tmp_path, copied_to, is_absolute, cwd):
    step = shutil.copytree(STEP_1, tmp_path / "my step", symlinks=True)
    launcher = step / LAUNCHER
    if copied_to:
        (tmp_path / copied_to).parent.mkdir(parents=True, exist_ok=True)
        launcher = launcher.rename(tmp_path / copied_to)
    if not is_absolute:
        launcher = launcher.relative_to(step)
    path = fake_deepspeed(tmp_path, 'printf "<%s>" "$@"; exit 7')

    result = tiny.shell("bash", launcher, "my output", "--data_path", "a b", "", cwd=tmp_path / cwd, PATH=path)
    assert result.returncode == 7, result.stderr
    assert result.stdout.startswith("<--num_gpus><1><main.py>")
    assert result.stdout.endswith("<--output_dir><my output><--data_path><a b><>")
    assert (tmp_path / cwd / "my output/training.log").read_text() == result.stdout


def test_a_launcher_that_cannot_find_the_helper_says_where_to_run_it(tmp_path):
    result = tiny.shell("bash", shutil.copy(STEP_1 / LAUNCHER, tmp_path), cwd=tmp_path)
    assert result.returncode == 2
    assert "training_scripts/launch.sh" in result.stderr and "from its step's folder" in result.stderr


def test_deepspeed_takes_the_launchers_place_and_so_gets_its_signals(tmp_path):
    environment = tiny.fresh_environment(PATH=fake_deepspeed(tmp_path, "echo $$; exec sleep 60"))
    command = ["bash", STEP_1 / LAUNCHER, tmp_path]
    with subprocess.Popen(command, cwd=STEP_1, env=environment, stdout=subprocess.PIPE) as process:
        deepspeed_pid = int(process.stdout.readline())
        process.terminate()
    assert deepspeed_pid == process.pid and process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fsdp", "full_shard"], "(?s)--zero_stage 3.*docs/migration.md"),
        (["--lora_dims", "4"], "did you mean --lora_dim"),
        (["--data_split", "1,2"], "three shares"),
        (["--per_device_train_batch_size", "0"], "at least 1"),
        (["--deepspeed_config", "ds.json"], "not supported"),
        (["--resume"], "needs --output_dir"),
        (["--adam_betas", "0.9"], "two numbers"),
        (["--adam_betas", "0.9", "1"], "below 1"),
    ],
)
def test_mistakes_in_flags_say_what_to_do(arguments, message):
    with pytest.raises(UserError, match=message):
        parse("sft", *arguments)


@pytest.mark.parametrize("command", RECIPES)
def test_help_has_every_flag_under_a_topic_and_those_with_no_effect_last(command):
    text = RECIPES[command][0].parser().format_help()
    *topics, last = re.split(r"(?m)^(?=\S.*:$)", text)
    assert len(topics) > 8 and "recipe's own" not in text and "--data_path" in topics[3]
    if command in ("eval", "sample"):
        assert "--eval_prompts" in text and "--kl_ctl" not in text and "No effect" not in text
        return
    assert last.count("\n  --") == last.count("No effect: ") == text.count("No effect: ") > 0


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("""echo 'Stopped by a prompt that says so'; echo '{"ended": "finished"}' > $2""", None),
        ("""(sleep 0.3; echo '{"ended": "stopped"}' > $2) &""", SystemExit),  # ranks that outlive their launcher
        ("exit 0", RunError),  # with no word of having finished, and a stale file that says so
    ],
)
def test_driver_goes_by_a_steps_status_and_not_by_its_log(tmp_path, monkeypatch, script, expected):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "status.json").write_text('{"ended": "finished"}')
    with pytest.raises(expected) if expected else nullcontext():
        pipeline.run_job(pipeline.Job(1, ["bash", "-c", script, "launcher"], tmp_path), tiny.fresh_environment())


def test_flag_reference_is_current():
    assert (tiny.ROOT / "docs/flags.md").read_text() == flag_reference(), "run python scripts/update_docs.py"


def test_driver_takes_the_old_flags_and_hands_each_other_flag_to_the_steps_that_know_it():
    line = (
        "--actor-model facebook/opt-13b --reward-model facebook/opt-350m --num-gpus 8 --max_prompt_seq_len "
        "1024 --max_answer_seq_len=1024 --lora_dim 8"
    )
    jobs = pipeline.plan_jobs(*pipeline.parser().parse_known_args(line.split()))
    assert [job.command[1].rpartition("training_scripts/")[2] for job in jobs] == [
        f"opt/single_node/run_{size}.sh" for size in ("13b", "350m", "13b")
    ]
    commands = [command_of(*job.command[1:]) for job in jobs]
    sft, reward, rlhf = (
        RECIPES[name][0].parse(c[c.index("main.py") + 1 :])
        for name, c in zip(("sft", "reward", "rlhf"), commands, strict=True)
    )
    assert (sft.max_seq_len, reward.max_seq_len, reward.lora_dim, rlhf.max_answer_seq_len) == (2048, 2048, 8, 1024)
    assert rlhf.actor_model_name_or_path == sft.output_dir == os.path.abspath("output/actor-models/13b")
    with pytest.raises(UserError, match="No step has a flag --typo"):
        pipeline.route_flags(["--typo"])
    assert pipeline.find_launcher(3, "bigcode/starcoderbase-1b", "single_gpu").parts[-3:] == (
        "starcoder",
        "single_gpu",
        "run_1b.sh",
    )


def test_driver_runs_real_launchers_and_stops_at_the_first_failing_step_with_its_error(tmp_path, actor, start_script):
    tiny.write_jsonl(
        tmp_path / "no pairs.jsonl", [{"prompt": row["prompt"], "answer": row["chosen"]} for row in tiny.pairs(60)]
    )
    flags = tiny.argv(data_path="no pairs.jsonl", max_prompt_seq_len=16, max_answer_seq_len=8, data_output_path="cache")
    result = start_script(tiny.ROOT / "train.py", "--actor-model", actor, "--reward-model", actor, *flags, cwd=tmp_path)
    assert result.wait(600) == 2 and "Step 2 failed" in result.stderr and "the data has no pairs" in result.stderr
    assert "ppl: " in result.stdout and "ppl: " in (tmp_path / "output/actor-models/actor/training.log").read_text()
    assert (tmp_path / "output/actor-models/actor/model.safetensors").exists() and not (
        tmp_path / "output/step3-models"
    ).exists()


def test_launchers_for_several_nodes_hand_on_the_hubs_settings_but_no_token(tmp_path, monkeypatch):
    (tmp_path / ".deepspeed_env").write_text("OWN=1")
    environment = {"PATH": fake_deepspeed(tmp_path, 'cat "$DS_ENV_FILE"'), "HF_HOME": "/hub", "HF_TOKEN": "secret"}
    launchers = {path.resolve() for path in tiny.ROOT.glob("training/*/training_scripts/*/multi_node/*.sh")}
    for launcher in launchers:
        models = ["a", "c"] if "step3" in str(launcher) else []
        lines = tiny.shell("bash", launcher, *models, cwd=tmp_path, **environment).stdout.split()
        assert {"HF_HOME=/hub", "OWN=1"} <= set(lines) and "secret" not in str(lines), launcher
    assert len(launchers) > 8


@pytest.mark.parametrize(
    ("more", "tasks"),
    [({"SLURM_STEP_ID": "4294967290"}, "1"), ({"MASTER_ADDR": "a"}, "1"), ({"SLURM_STEP_ID": "0"}, "8")],
    ids=["salloc's shell", "a batch script", "srun"],
)
def test_only_srun_starts_slurms_other_tasks(monkeypatch, more, tasks):
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"} | more)
    ranks.describe_in_environment()
    assert os.environ["WORLD_SIZE"] == tasks
