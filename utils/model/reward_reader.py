"""How a reward model reads a text, so that every step and tool gives that text the same score."""

from collections.abc import Sequence

from dschat.utils.configs import EOT_TOKEN
from dschat.utils.errors import UserError
from dschat.utils.model.families import position_limit, text_config
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import (
    Tokenizer,
    add_token,
    encode,
    keep_end,
    vocabulary_size,
    without_closing_eos,
)
from dschat.utils.model.spec import ModelSpec

NO_LIMIT = 2**31  # the length limit of a model that has none


class RewardReader:
    """Turns texts and rollouts into a reward model's tokens, and holds the spec that loads it."""

    def __init__(
        self, source: ModelSource, tokenizer: Tokenizer, label: str | None = None, added_token: str | None = None
    ) -> None:
        if source.kind == "language" and not source.planning:
            raise UserError(
                f"{source.label} has no value head or classifier among its weights. "
                "Give the folder that step 2 wrote, or a sequence classifier."
            )
        self.source = source
        self.tokenizer = tokenizer
        self.is_causal = source.kind != "classifier"
        if tokenizer is not None and source.kind == "value":
            add_token(tokenizer, added_token)
        self.spec = ModelSpec(
            "reward",
            source,
            "value" if self.is_causal else "classifier",
            vocabulary_size(tokenizer),
            label=self._label_index(label),
        )
        self.limit = position_limit(source.config) or NO_LIMIT
        self.closing_text = self._closing_text()

    def _label_index(self, label: str | None) -> int:
        """Returns the output that --reward_label names or numbers. The default is the last."""
        if self.source.kind in ("value", "language", "unknown"):
            if label is not None:
                raise UserError(f"--reward_label is for classifiers, and {self.source.label} has a value head.")
            return 0
        id2label = self.source.config.id2label
        by_name = {str(name).lower(): index for index, name in id2label.items()}
        by_number = {str(index): index for index in by_name.values()}
        indices = by_number | by_name
        if label is None:
            return max(indices.values())
        if label.lower() not in indices:
            known = ", ".join(str(name) for name in id2label.values())
            raise UserError(f"--reward_label {label} is not a label of {self.source.label}, which has: {known}.")
        return indices[label.lower()]

    def _closing_text(self) -> str:
        """Returns the text that ended every example when the model was trained.

        DeepSpeed-Chat's step 2 appends a literal that most tokenizers read as ordinary tokens.
        """
        if self.source.kind != "value" or self.tokenizer is None:
            return ""
        if "closing_text" in self.source.record:
            return self.source.record["closing_text"]
        return "" if self.tokenizer.eos_token == EOT_TOKEN else EOT_TOKEN

    def tokens_of_text(self, text: str) -> list[int]:
        ids = encode(self.tokenizer, text)
        if self.source.kind == "value":
            return without_closing_eos(self.tokenizer, ids)
        return self.up_to_its_score(ids)

    def up_to_its_score(self, ids: list[int]) -> list[int]:
        """Drops the tokens after the one at which the score is read.

        transformers reads a causal classifier, in training too, at the last token that is not its
        padding.
        """
        config = text_config(self.source.config)
        pad_id = None
        if self.source.kind == "linear_classifier":
            pad_id = getattr(config, "pad_token_id", None)
        ends = (index + 1 for index, token in enumerate(ids) if token != pad_id)
        return ids[: max(ends, default=len(ids))]

    def tokens_of_rollout(self, text: str, ids: Sequence[int] | None) -> list[int]:
        """Returns the tokens that score a rollout, which end with the closing text.

        `ids` are the actor's tokens less any closing EOS, or None if this model has other tokens.
        """
        if ids is None or (self.closing_text and self.tokens_of_text(text) == ids):
            # The closing text may merge with the last word, so the two are encoded together.
            return self.tokens_of_text(text + self.closing_text)
        return [*ids, *encode(self.tokenizer, self.closing_text, add_special_tokens=False)]

    def fitted(self, ids: list[int]) -> list[int]:
        """Cuts the start off a text that is too long. An empty text gets one token to be read at."""
        return keep_end(self.tokenizer, ids, self.limit) or [self.tokenizer.eos_token_id or 0]
