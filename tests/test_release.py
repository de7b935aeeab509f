"""What release 0.1 offered keeps working: its names, its flags, copies of its recipes, and programs written on it."""

import importlib
import shutil

import pytest
import release_surface
import tiny

SURFACE = tiny.fixture_json("release-0.1/surface.json")
RECIPES = {
    "sft": "step1_supervised_finetuning",
    "reward": "step2_reward_model",
    "dpo": "step2_dpo_finetuning",
    "rlhf": "step3_rlhf_finetuning",
}


def broken_calls(before, now):
    """Ways in which a call that `before` took would now fail, or mean something else."""
    if now is None:
        return ["it is no longer callable"]
    by_name, problems = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}, []
    for place, (name, kind, default) in enumerate(before):
        new_place, new_kind, new_default = by_name.get(name, (None, None, None))
        if new_kind != kind or (kind != "KEYWORD_ONLY" and not kind.startswith("VAR") and new_place != place):
            problems.append(f"{name} has gone or moved")
        elif default not in ("required", new_default):
            problems.append(f"the default of {name} has changed")
    known = {name for name, _, _ in before}
    required = [name for name, kind, default in now if default == "required" and not kind.startswith("VAR")]
    return problems + [f"{name} is new and required" for name in required if name not in known]


def test_every_name_still_takes_the_calls_that_it_took():
    problems = []
    for module, names in SURFACE["names"].items():
        importlib.import_module(module)
        for name, before in names.items():
            try:
                now = release_surface.arguments(release_surface.find(module, name))
            except AttributeError:
                problems.append(f"{module}.{name} has gone")
            else:
                problems += [f"{module}.{name}: {p}" for p in ([] if before is None else broken_calls(before, now))]
    assert not problems, "\n".join(problems)


def test_the_comparison_notices_each_kind_of_break():
    def breaks(now):
        return broken_calls(release_surface.arguments(lambda a, b=1: 0), release_surface.arguments(now))

    assert not breaks(lambda a, b=1, c=2: 0)
    assert all(map(breaks, [lambda a: 0, lambda a, b: 0, lambda a, b=2: 0, lambda a, c=0, b=1: 0, 5]))
    assert breaks(lambda a, b=1, *, c: 0) and breaks(lambda a, *, b=1: 0)


@pytest.mark.parametrize("module", SURFACE["flags"])
def test_every_flag_still_parses_as_it_did(module):
    now = release_surface.flags(module)
    for spelling, (destination, values, is_required, choices) in SURFACE["flags"][module].items():
        takes = [[destination, values], *[[destination, "+"]] * (values is None)]  # one value, or now more
        assert now[spelling][:2] in takes and set(choices) <= set(now[spelling][3] or choices), spelling
        assert is_required or not now[spelling][2], spelling


@pytest.mark.parametrize("command", RECIPES)
def test_a_copy_of_each_recipe_trains_as_todays_does(tmp_path, supervised, rlhf, command):
    """Copied beside the stock recipes under a name of the user's own, and started by its own launcher."""
    shutil.unpack_archive(tiny.FIXTURES / "release-0.1/recipes.tar.gz", tmp_path / "released")
    copy = shutil.copytree(tmp_path / "released" / RECIPES[command], tmp_path / "training/my-recipe")
    (tmp_path / "dschat.py").symlink_to(tiny.ROOT / "dschat.py")
    flags = (rlhf | {"ppo_epochs": 2, "eval_steps": 2} if command == "rlhf" else supervised) | {"save_steps": 2}
    if command == "dpo":
        result = tiny.shell("python", "main.py", *tiny.argv(**flags, output_dir=tmp_path / "old"), cwd=copy)
    else:
        (launcher,) = copy.glob("training_scripts/any_model/single_gpu/run.sh")
        launcher.write_text(launcher.read_text().replace("exec deepspeed --num_gpus 1", "exec python"))  # quicker
        positionals = ["a", "c", "", "", tmp_path / "old"] if command == "rlhf" else [tmp_path / "old"]
        result = tiny.shell("bash", launcher, *positionals, *tiny.argv(**flags), cwd=copy)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]

    given = tiny.fixture_json(tmp_path / "old/run.json")["flags"]
    tiny.run(command, **given | {"output_dir": tmp_path / "new"})
    for old, new in zip(tiny.metrics(tmp_path / "old"), tiny.metrics(tmp_path / "new"), strict=True):
        results = {name: value for name, value in old.items() if not name.endswith(("_s", "_gib"))}
        assert {name: new[name] for name in results} == pytest.approx(results, rel=1e-4, abs=1e-5)


def test_a_program_that_subclasses_step_3_gets_its_own_reward_and_loss(tmp_path, rlhf):
    def old(name):
        return release_surface.find(*f"dschat.{name}".rsplit(".", 1))

    class Shifted(old("step3_rlhf_finetuning.rewards.Rewards")):
        def finish(self, sample, by_model):
            super().finish(sample, by_model)
            sample.reward += 100

    class Bolder(old("step3_rlhf_finetuning.learner.Learner")):
        def losses(self, samples, whitened=None):
            losses = super().losses(samples, whitened)
            return losses | {"actor_loss": losses["actor_loss"] - 1000 * losses["entropy"]}

    flags = tiny.argv(**rlhf | {"max_steps": 1}, lam=1, eval_steps=1, output_dir=tmp_path)
    config = old("step3_rlhf_finetuning.flags.RLHFConfig").parse(flags)
    with old("utils.runtime.run.started")(config) as run:
        stock, prompts, schedule = old("step3_rlhf_finetuning.main.prepare")(run, config)
        learner = Bolder(stock.engine, config)
        learner.rewards = Shifted(stock.engine, config)
        old("step3_rlhf_finetuning.main.train")(run, config, learner, prompts, schedule)
        samples = old("step3_rlhf_finetuning.evaluation.answer_held_out")(learner, prompts.held_out)
    (row,) = tiny.metrics(tmp_path)
    assert row["critic_loss"] > 4000 and row["actor_loss"] < -1000 and row["eval_kl"] != 0
    assert all(sample.reward > 90 and len(sample.old_logprobs) == len(sample.answer) for sample in samples)
    assert (tmp_path / "actor/config.json").exists() and learner.updates_done == 1


def test_a_program_with_a_recipe_of_its_own_trains(tmp_path, supervised):
    stock = importlib.import_module("dschat.step1_supervised_finetuning.main")

    class Doubled(stock.SFT):
        def __init__(self, config):
            super().__init__(config)
            self.purpose = "answers_only"

        def measure(self, rows):
            return {"loss": 2 * super().measure(rows)["loss"]}

    Doubled(stock.SFTConfig.parse(tiny.argv(**supervised, output_dir=tmp_path / "own"))).train(eval_interval=1)
    tiny.run("sft", **supervised, answer_only_loss=True, output_dir=tmp_path / "stock")
    own, stock = (tiny.metrics(tmp_path / name)[0] for name in ("own", "stock"))
    assert own["loss"] == pytest.approx(2 * stock["loss"]) and "eval_loss" in own
