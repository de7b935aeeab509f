"""Finding a model's tokenizer, and the tokens that end an answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.source import ModelSource

Tokenizer: TypeAlias = PreTrainedTokenizerBase
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "spm.model")
PROBE = "Two  tokenizers, 12345 ways:\n\t안녕 café."


class NoTokenizer(UserError):
    pass


def _tokenizer_home(source: ModelSource, seen: tuple[str, ...] = ()) -> str | None:
    """DeepSpeed-Chat's folders hold a bare vocabulary; the whole tokenizer is where their config points."""
    vocabulary = next((name for name in VOCABULARY_FILES if source.file(name)), None)
    settings = source.read_json("tokenizer_config.json")
    if vocabulary == "tokenizer.json" or (vocabulary and settings) or "auto_map" in settings:
        return source.name
    if source.adapter:
        return _tokenizer_home(source.base, seen)
    origin = source.settings.get("_name_or_path")
    if not origin or origin == source.name:
        # A bare sentencepiece model would load, and silently lose its BOS.
        return source.name if vocabulary in ("vocab.json", "vocab.txt") else None
    for candidate in (Path(origin), Path(source.name).parent / origin):
        if (candidate / "tokenizer_config.json").exists() or (candidate / "tokenizer.json").exists():
            return str(candidate)
    try:
        return None if origin in seen else _tokenizer_home(ModelSource(origin, "_name_or_path"), (*seen, origin))
    except UserError:
        return None


def find_tokenizer(source: ModelSource, given: str | None = None, flag: str = "--tokenizer_name_or_path") -> Tokenizer:
    home = given or _tokenizer_home(source)
    if home is None:
        origin = source.settings.get("_name_or_path")
        gone = f", and {origin}, which its config names, cannot be found" if origin else ""
        raise NoTokenizer(f"{source.label} has no complete tokenizer{gone}. Name one with {flag}.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(home, trust_remote_code=source.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer in {home} does not load: {brief(error)} Name another with {flag}.") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NoTokenizer(f"{home} holds no vocabulary. Name a tokenizer with {flag}.")
    return tokenizer


def find_unless_planning(source: ModelSource, given: str | None, flag: str = "--tokenizer_name_or_path") -> Tokenizer:
    """A plan can do without, and gets None."""
    try:
        return find_tokenizer(source, given, flag)
    except NoTokenizer:
        if source.planning:
            return None
        raise


def add_token(tokenizer: Tokenizer, token: str | None) -> None:
    if token and token not in tokenizer.all_special_tokens:
        tokenizer.add_special_tokens({"extra_special_tokens": [token]}, replace_extra_special_tokens=False)


def choose_eos(tokenizer: Tokenizer, source: ModelSource, eos_token: str | None, added_token: str | None) -> None:
    """Makes the tokenizer's EOS the token that answers end on, which is how saved folders remember it."""
    if eos_token and eos_token not in tokenizer.get_vocab():
        raise UserError(f"--eos_token {eos_token} is not one token of the tokenizer of {source.label}.")
    if chosen := eos_token or added_token:
        add_token(tokenizer, chosen)
        if (former := tokenizer.eos_token) != chosen:
            tokenizer.eos_token = chosen
            add_token(tokenizer, former)
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {source.label} has no EOS token. Name one of its tokens with --eos_token.")
    listed = _listed_stop_ids(tokenizer, source)
    in_config = source.text_settings.get("eos_token_id")
    if not chosen and in_config is not None and not {*_as_list(in_config)} & {tokenizer.eos_token_id, *listed}:
        log.warn(
            f"config.json of {source.label} has eos_token_id {in_config}, but the tokenizer's EOS is "
            f"{tokenizer.eos_token_id} ({tokenizer.eos_token}). The tokenizer's is used; --eos_token names another."
        )


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _listed_stop_ids(tokenizer: Tokenizer, source: ModelSource) -> list[int]:
    """A lone id that is an ordinary word, the BOS or padding is a config's leftover default, and does not count."""
    lists = [_as_list(own.get("eos_token_id")) for own in (source.generation_settings, source.text_settings)]
    others = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id} - {tokenizer.eos_token_id}
    markers = tokenizer.added_tokens_decoder.keys() - others
    return list(dict.fromkeys(token for ids in lists for token in ids if len(ids) > 1 or token in markers))


class AnswerEnding(NamedTuple):
    stop_ids: tuple[int, ...] = ()  # what the saved model will list
    former: int | None = None  # the EOS that an added token has replaced
    is_new: bool = False  # whether the tokenizer has had to learn the token


def choose_ending(
    tokenizer: Tokenizer | None, source: ModelSource, eos_token: str | None, added_token: str | None
) -> AnswerEnding:
    """Sets the tokenizer's EOS. --eos_token replaces the model's stop ids, and an added token joins a list of them."""
    if tokenizer is None:  # a plan needs none
        return AnswerEnding()
    listed, former, size = _listed_stop_ids(tokenizer, source), tokenizer.eos_token_id, len(tokenizer)
    choose_eos(tokenizer, source, eos_token, added_token)
    kept = [] if eos_token or listed == [former] else listed
    stop_ids = tuple(dict.fromkeys([*kept, tokenizer.eos_token_id]))
    return AnswerEnding(stop_ids, None if eos_token or not added_token else former, len(tokenizer) > size)


def padding_id(tokenizer: Tokenizer) -> int:
    """For the padded tensors and files that other code reads; dschat itself goes by lengths."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def vocabulary_size(tokenizer: Tokenizer | None) -> int:
    return 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1


def same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    return first.get_vocab() == second.get_vocab() and encode(first, PROBE) == encode(second, PROBE)


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> list[int]:
    ids = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    return with_one_bos(tokenizer, ids) if add_special_tokens else ids


def with_one_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """A tokenizer adds its BOS even to a text that starts with one."""
    return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id else ids


def decode(tokenizer: Tokenizer, ids: Sequence[int], with_special_tokens: bool = False) -> str:
    return tokenizer.decode(ids, skip_special_tokens=not with_special_tokens, clean_up_tokenization_spaces=False)


def decode_answer(
    tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int], with_special_tokens: bool = False
) -> str:
    """Decodes after the prompt's last token, because sentencepiece drops the space that opens a text."""
    lead, whole = (decode(tokenizer, [*prompt[-1:], *tail], with_special_tokens) for tail in ((), answer))
    return whole[len(lead) :] if whole.startswith(lead) else decode(tokenizer, answer, with_special_tokens)


def decode_with_tags(
    tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int], stop_ids: Sequence[int]
) -> str:
    """Keeps special tokens such as a thinking marker, but none that only start, end or pad a text."""
    silent = {*stop_ids, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    return decode_answer(tokenizer, prompt, [token for token in answer if token not in silent], True)


def without_closing_eos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def keep_end(tokenizer: Tokenizer, ids: list[int], limit: int) -> list[int]:
    """Drops tokens from the start, but not an opening BOS or CLS."""
    if len(ids) <= limit:
        return ids
    opening = ids[:1] if limit > 1 and ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []
    return opening + ids[len(ids) - limit + len(opening) :]
