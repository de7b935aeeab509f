"""The sizes of the pieces that work is cut into."""

from dataclasses import dataclass, field

MAX_DRAFT_TOKENS = 7


@dataclass
class Chunks:
    """How an update's work is cut, which never changes what is learned. A run halves a chunk that is too large."""

    micro_batch_tokens: int = 4096  # the tokens that a training pass computes; a shared token counts once
    scoring_tokens: int = 4096  # the tokens that a pass with no gradients computes
    recompute_layers: dict[str, int] = field(default_factory=dict)  # the layers recomputed in backward, by role
    offload_inputs: bool = False  # whether the recomputed layers keep their inputs in host RAM
    tile_tokens: int = 0  # that a feed-forward block takes at a time; 0 for all
    rollout_rows: int = 32  # the rows that decode at once, each in a slot
    prefill_tokens: int = 4096  # the prompt tokens that are prefilled in one pass
    fuse_bytes: int = 2**30  # the room for elements that unfusing the adapters could not otherwise restore
    join_projections: bool = False  # whether decoding joins q, k and v into one matrix
    # Under ZeRO-3, each rank may hold the whole actor to decode. Otherwise all ranks take each step together.
    gather_actor: bool = True
    # A tree's sequences, counted in full, may have this many times the tokens that a pass may compute.
    keys_per_token: int = 3
    cache_tokens: int = 0  # the most that the KV cache may grow to; 0 allows every slot its full length
    # An actor that is not gathered may decode on its shards: activations travel, and not each layer for each token.
    on_shards: bool = False
    draft_tokens: int | None = None  # that each row drafts in a decode step; None leaves it to the counts
    # Gradients are summed in fp32 where there are so many micro-batches that 16 bits would lose some.
    fp32_sums: bool = False
