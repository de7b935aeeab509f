"""What each step wants of a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Purpose:
    """Which parts of a row a recipe needs, and which of their tokens carry loss."""

    key: str  # names the token cache, by which checkpoints know their data, so it must never change
    step: int  # the step whose share of --data_split it gets
    answers: int  # 0 for the prompt alone, 1 for an answer, 2 for a pair
    predicts: bool = False  # the model predicts the tokens, through an EOS; otherwise it reads the text before any EOS
    skips_prompt: bool = False  # only the last answer carries loss
    skips_others: bool = False  # only the assistant's turns carry loss
    skips_others_in_chats: bool = False  # as `skips_others` for a chat, while every token of a text row carries loss
    whole_answers: bool = False  # of a pair, the tokens that both answers start with count too
    is_rated: bool = False  # each answer is marked as good or bad, and both kinds are kept


WHOLE_TEXTS = Purpose("sft", step=1, answers=1, predicts=True)
ANSWERS = Purpose("answers_only", step=1, answers=1, predicts=True, skips_prompt=True)
ASSISTANT_TURNS = Purpose("assistant", step=1, answers=1, predicts=True, skips_others=True)
TEXTS_AND_ASSISTANT_TURNS = Purpose("all_text", step=1, answers=1, predicts=True, skips_others_in_chats=True)
SCORED_PAIRS = Purpose("reward", step=2, answers=2)
PREDICTED_PAIRS = Purpose("dpo", step=2, answers=2, predicts=True, skips_others=True)
WHOLE_ANSWER_PAIRS = Purpose("whole_pairs", step=2, answers=2, predicts=True, skips_others=True, whole_answers=True)
RATED_ANSWERS = Purpose("rated", step=2, answers=1, predicts=True, skips_prompt=True, is_rated=True)
PROMPTS = Purpose("prompts", step=3, answers=0)
