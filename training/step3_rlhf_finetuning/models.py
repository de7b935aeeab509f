"""Step 3's models, and how the actor samples."""

from dschat.api import ModelLoader, Models, Sampling

from .flags import RLHFConfig


def build_models(loader: ModelLoader, config: RLHFConfig) -> Models:
    """To draw tokens in another way, subclass `Sampling` here."""
    sampling = Sampling(
        max_tokens=config.max_answer_seq_len,
        stop_ids=loader.inputs.stop_ids,
        seed=config.seed,
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        greedy=config.greedy,
        find_stop=loader.inputs.stop_finder(config.stop_strings),
    )
    return loader.load(sampling)
