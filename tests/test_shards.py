"""Three real ranks that decode on ZeRO-3's shards. `shards_worker.py` compares their tokens and log-probs."""

import tiny
import torch


def test_three_ranks_decode_as_one_with_adapters_tied_heads_cut_rows_and_a_rank_without_rows(tmp_path, start_ranks):
    def with_biases(model):
        for name, parameter in model.named_parameters():
            parameter.add_(name.endswith("bias") * 0.1 * torch.randn_like(parameter))

    even = {"hidden_size": 24, "intermediate_size": 48, "vocab_size": 306, "tie_word_embeddings": False}
    for family, changes in {"llama": even, "starcoder2": {}, "opt": {}, "gpt2": {}}.items():
        tiny.language_model(tmp_path / family, family, edit=with_biases, num_hidden_layers=1, **changes)
    recurrent = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    tiny.shaped_model(tmp_path / "qwen3_5", "qwen3_5_moe", **recurrent)
    tiny.shaped_model(tmp_path / "granite", "granite", num_hidden_layers=1)
    for rank in start_ranks(3, "tests/shards_worker.py", tmp_path):
        assert rank.wait() == 0, rank.stderr[-5000:]

    results, released = tiny.fixture_json(tmp_path / "results.json"), tiny.fixture_json("recorded-answers.json")
    assert results["recorded"] == released and not results["warnings"]
    assert results["staying"]["llama"] > 0.9 and len(results["staying"]) == 6
    assert results["recorded, after a failed check"] == released
    assert "Decoding on the shards failed its check" in results["later warnings"][0]
