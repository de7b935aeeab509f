"""From the tokens of a finished answer or episode to its `Sample`."""

from dschat.utils.data.conversation import Conversation, Messages, as_messages, message
from dschat.utils.data.format import Format
from dschat.utils.data.tokenizing import Encoded, Note
from dschat.utils.model.files.tokenizer import decode_answer, decode_with_tags
from dschat.utils.rl.models import Models
from dschat.utils.rl.samples import Sample
from dschat.utils.rl.token_account import TokenAccount
from dschat.utils.rollout.sampling import Answer

Asked = tuple[int, Encoded, int]  # a prompt's place in the run's order, the prompt, and which of its answers this is


def _question(format: Format, prompt: Encoded) -> str | Messages:
    """A chat's messages, if the run has kept its rows, and otherwise the prompt's text."""
    if not (prompt.asked and prompt.notes & Note.IS_CHAT):
        return prompt.text
    chat = format.as_read(Conversation.from_json(prompt.asked))
    messages = format.messages(as_messages(chat.prompt), chat)
    return [*messages, message("assistant", chat.prefill)] if chat.prefill else messages


def sample_of_answer(models: Models, index: int, prompt: Encoded, answer: Answer) -> Sample:
    account = TokenAccount()
    account.add(None, prompt.tokens, answer)
    return sample_of(models, index, prompt, account)


def sample_of(models: Models, index: int, prompt: Encoded, account: TokenAccount) -> Sample:
    """The account's last turn is the answer."""
    tokenizer = models.actor.tokenizer
    stop_ids = models.sampling.stop_ids
    (*branches, (tokens, action_positions)), sampler_logprobs = account.sequences()
    last_turn = account.turns[-1].answer
    before_last_turn = tokens[: -len(last_turn.tokens)]
    said = [token for token in last_turn.tokens if token not in stop_ids]
    answer_text = decode_answer(tokenizer, before_last_turn, said)
    first_action = action_positions[0]
    completion = decode_with_tags(tokenizer, tokens[:first_action], tokens[first_action:], stop_ids)
    messages = []
    if prompt.notes & Note.IS_CHAT:
        reader = models.inputs.response_reader
        messages = [reader.read(before_last_turn, last_turn.tokens)[0] if reader else message("assistant", completion)]
        if reader and reader.hides_thinking:
            answer_text = reader.without_special_tokens(str(messages[0]["content"]))
    return Sample(
        tokens=tokens,
        action_positions=action_positions,
        stopped=last_turn.stopped,
        index=index,
        prompt_text=prompt.text,
        answer_text=answer_text,
        columns=prompt.columns,
        sampler_logprobs=sampler_logprobs,
        conversation=prompt.conversation,
        asked=prompt.asked,
        completion=completion,
        messages=messages,
        branches=branches,
        question=_question(models.inputs.format, prompt),
    )
