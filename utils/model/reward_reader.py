"""How a reward model reads a text, so that every step and tool gives that text the same score."""

from collections.abc import Sequence

from dschat.utils.config import EOT_TOKEN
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


class RewardReader:
    def __init__(
        self, source: ModelSource, tokenizer: Tokenizer, label: str | None = None, added_token: str | None = None
    ) -> None:
        if source.kind == "language" and not source.planning:
            raise UserError(
                f"{source.label} has no value head or classifier among its weights. "
                "Give the folder that step 2 wrote, or a sequence classifier."
            )
        self.source, self.tokenizer, self.is_causal = source, tokenizer, source.kind != "classifier"
        if tokenizer is not None and source.kind == "value":
            add_token(tokenizer, added_token)
        head = "value" if self.is_causal else "classifier"
        self.spec = ModelSpec("reward", source, head, vocabulary_size(tokenizer), label=self._label_index(label))  # type: ignore[arg-type]
        self.limit = position_limit(source.config) or 2**31
        self.closing_text = self._closing_text()

    def _label_index(self, label: str | None) -> int:
        if self.source.kind in ("value", "language", "unknown"):
            if label is not None:
                raise UserError(f"--reward_label is for classifiers, and {self.source.label} has a value head.")
            return 0
        names = {str(name).lower(): index for index, name in self.source.config.id2label.items()}
        names = {str(index): index for index in names.values()} | names
        if label is not None and label.lower() not in names:
            known = ", ".join(map(str, self.source.config.id2label.values()))
            raise UserError(f"--reward_label {label} is not a label of {self.source.label}, which has: {known}.")
        return max(names.values()) if label is None else names[label.lower()]

    def _closing_text(self) -> str:
        """DeepSpeed-Chat's step 2 ended every text with a literal that most tokenizers read as ordinary tokens."""
        if self.source.kind != "value" or self.tokenizer is None:
            return ""
        if "closing_text" in self.source.record:
            return self.source.record["closing_text"]
        return "" if self.tokenizer.eos_token == EOT_TOKEN else EOT_TOKEN

    def tokens_of_text(self, text: str) -> list[int]:
        ids = encode(self.tokenizer, text)
        return without_closing_eos(self.tokenizer, ids) if self.source.kind == "value" else self.up_to_its_score(ids)

    def up_to_its_score(self, ids: list[int]) -> list[int]:
        """transformers reads a causal classifier, in training too, at the last token that is not its padding."""
        config = text_config(self.source.config)
        padding = getattr(config, "pad_token_id", None) if self.source.kind == "linear_classifier" else None
        return ids[: max((at + 1 for at, token in enumerate(ids) if token != padding), default=len(ids))]

    def tokens_of_rollout(self, text: str, ids: Sequence[int] | None) -> list[int]:
        """`ids` are the actor's own tokens less any closing EOS, if this model shares them."""
        if ids is None or (self.closing_text and self.tokens_of_text(text) == ids):
            return self.tokens_of_text(text + self.closing_text)  # the closing text may merge with the last word
        return [*ids, *encode(self.tokenizer, self.closing_text, add_special_tokens=False)]

    def fitted(self, ids: list[int]) -> list[int]:
        """Text that is too long loses its start. An empty one still needs a position to be read at."""
        return keep_end(self.tokenizer, ids, self.limit) or [self.tokenizer.eos_token_id or 0]
