"""How an update's work is cut. None of this changes what is learned."""

from dataclasses import dataclass, field


@dataclass
class Chunks:
    """Not frozen: a run halves a chunk that turns out too large."""

    micro_batch_tokens: int = 4096
    scoring_tokens: int = 4096  # in a pass with no gradients
    recompute_layers: dict[str, int] = field(default_factory=dict)  # by role
    rollout_rows: int = 32
    prefill_tokens: int = 4096
    fuse_bytes: int = 2**30  # for the elements that unfusing could not otherwise restore
    join_projections: bool = False
    gather_actor: bool = True  # under ZeRO-3; otherwise ranks decode in lockstep
