"""`dschat compare`: its statistics, its pairing, a judge in both orders, and its page."""

import json
import random
from statistics import fmean

import judges
import pytest
import tiny
from judges import MockJudge, verdicts

from dschat.tools.paired import Comparison, Scores, t_quantile
from dschat.utils.errors import UserError


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It seldom stops early, so its answers are longer than the actor's."""
    return tiny.language_model(tmp_path_factory.mktemp("other"))


@pytest.fixture
def flags(common, function):
    reward = {"reward_function": function("return [len(answer) for answer in answers]"), "reward_workers": 0}
    return reward | {"eval_data_path": common["data_path"], "max_answer_seq_len": 8}


def compare(a, b, folder, **flags):
    tiny.run("compare", a, b, **flags, output_dir=folder)
    return json.loads((folder / "compare.json").read_bytes())


def test_the_interval_is_students_over_the_prompts():
    assert [t_quantile(n) for n in (1, 4, 9, 120, 10**5)] == pytest.approx([12.706, 2.776, 2.262, 1.98, 1.96], abs=1e-3)
    found = Comparison.of([Scores(0, 0, 1), Scores(0, 0, 3), Scores(1, 1, 1), Scores(2, 5, 4), Scores(3, 0, 3)])
    error = (10 / 3 / 4) ** 0.5  # of the differences 2, 0, -1 and 3
    assert found.difference == pytest.approx((1, error, 1 - 3.1824 * error, 1 + 3.1824 * error), abs=1e-3)
    assert (found.prompts, found.win_rate.mean, found.win_rate.high, found.winner) == (4, 0.625, 1, "tie")


@pytest.mark.parametrize("prompts", [3, 8, 60])
def test_equal_models_are_called_different_at_most_about_one_time_in_twenty(prompts):
    draw = random.Random(0)

    def winner():
        return Comparison.of(Scores(row, draw.random() < 0.3, draw.random() < 0.3) for row in range(prompts)).winner

    assert fmean(winner() != "tie" for _ in range(400)) < 0.07


def test_models_and_their_evaluations_give_the_same_figures(tmp_path, actor, other, flags, capsys):
    found = compare(actor, other, tmp_path / "models", **flags, eval_samples=2)
    assert found["winner"] == "B" and "By reward: B is better, by " in capsys.readouterr().out
    tiny.run("eval", **flags, model_name_or_path=actor, eval_samples=2, output_dir=tmp_path / "eval")
    a, b = (tiny.read_jsonl(folder / "answers.jsonl") for folder in (tmp_path / "eval", tmp_path / "models/b"))
    gaps = [len(second["answer"]) - len(first["answer"]) for first, second in zip(a, b, strict=True)]
    reward = found["measures"]["reward"]
    assert reward["difference"]["mean"] == pytest.approx(fmean(gaps)) and reward["prompts"] == 48
    assert reward["win_rate"]["mean"] == pytest.approx(fmean((gap > 0) + (gap == 0) / 2 for gap in gaps))

    assert compare(tmp_path / "eval", tmp_path / "models/b", tmp_path / "both")["measures"] == found["measures"]
    assert compare(other, tmp_path / "eval", tmp_path / "mixed", **flags, eval_samples=2)["winner"] == "A"


def test_a_model_ties_with_itself_and_a_judge_that_prefers_the_first_answer_ties_any_two(tmp_path, actor, other, flags):
    found = compare(actor, actor, tmp_path / "self", **flags, dtype="bf16")
    assert found["winner"] == "tie" and found["measures"]["reward"]["difference"]["high"] == 0
    with MockJudge(lambda _, body, __: verdicts(body, lambda _, place: 3 if place else 9)) as judge:
        found = compare(actor, other, tmp_path / "first", **flags | judge.flags | {"reward_function": None})
    assert (
        found["winner"] == "tie"
        and list(found["measures"]) == ["judge"]
        and "prefers a place" in str(found["warnings"])
    )
    assert found["measures"]["judge"]["win_rate"] == {"mean": 0.5, "error": 0, "low": 0.5, "high": 0.5}

    def by_length(number, body, _):
        return "Hm." if number == 5 else verdicts(body, lambda answer, _: min(10, len(answer) / 2))

    with MockJudge(by_length) as judge:
        found = compare(tmp_path / "first/a", tmp_path / "first/b", tmp_path / "length", **judge.flags)
    assert (found["winner"], found["judge_failures"], found["measures"]["judge"]["prompts"]) == ("B", 1, 47)
    found = compare(
        tmp_path / "first/a", tmp_path / "first/b", tmp_path / "own", judge_model=judges.local_judge(tmp_path)
    )
    assert found["measures"]["judge"]["prompts"] == 48


def test_evaluations_of_other_prompts_or_by_other_rewards_are_refused(tmp_path, actor, flags, common, function):
    changes = {"a": {}, "data": {"eval_data_path": common["eval_data_path"]}, "weights": {"reward_weights": 2}}
    changes["code"] = {"reward_function": function("return [1] * len(answers)", "ones")}
    for name, changed in changes.items():
        tiny.run("eval", **flags | changed, model_name_or_path=actor, output_dir=tmp_path / name)
    for name, message in (("data", "not answered the same prompts"), ("weights", "--reward_weights"), ("code", "code")):
        with pytest.raises(UserError, match=message):
            compare(tmp_path / "a", tmp_path / name, tmp_path / "out")
    with pytest.raises(UserError, match="The model B, ./nowhere"):
        compare(actor, "./nowhere", tmp_path / "out", **flags)
    with pytest.raises(UserError, match="before any flag"):
        tiny.run("compare", actor, **flags)
    (tmp_path / "a/eval.json").unlink()
    with pytest.raises(UserError, match="has not finished"):
        compare(tmp_path / "a", tmp_path / "code", tmp_path / "out")


def test_the_page_keeps_answers_as_text_with_those_that_differ_most_first(tmp_path):
    answers = {
        "a": [("same", 1), ("안녕하세요", 1), ("near", 1)],
        "b": [("same", 1), ("<script>x</script>", 9), ("far", 0)],
    }
    for side, scored in answers.items():
        (tmp_path / side).mkdir()
        rows = [
            {"row": row, "prompt": f"<b>q{row}", "answer": text, "score": score, "ending": "stop"}
            for row, (text, score) in enumerate(scored)
        ]
        tiny.write_jsonl(tmp_path / side / "answers.jsonl", rows)
        (tmp_path / side / "eval.json").write_text('{"prompts": 3, "samples": 1}')
    compare(tmp_path / "a", tmp_path / "b", tmp_path / "out")
    page = (tmp_path / "out/compare.html").read_text(encoding="utf-8")
    assert page.index("안녕하세요") < page.index("&lt;script&gt;") < page.index(">far<") < page.index(">same<")
    assert "<script>" not in page and "<b>q" not in page and "within noise" in page
