"""Finding a model's tokenizer, and the tokens that end an answer."""

import copy
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.model.families import position_limit
from dschat.utils.model.files import saved_template
from dschat.utils.model.files.source import ModelSource

Tokenizer: TypeAlias = PreTrainedTokenizerBase
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "spm.model")
PROBE = "Two  tokenizers, 12345 ways:\n\t안녕 café."
# This invisible break, put inside a marker such as <eos>, keeps the marker from being read as its token.
BREAK = "\u200b\u2060"
_readers_of_breaks: WeakKeyDictionary[Tokenizer, Tokenizer] = WeakKeyDictionary()


class NoTokenizer(UserError):
    """A model has no complete tokenizer, and none was named."""


def _tokenizer_home(source: ModelSource, seen: tuple[str, ...] = ()) -> str | None:
    """Returns the folder or hub id of the model's whole tokenizer, or None.

    DeepSpeed-Chat's folders hold a bare vocabulary, and the whole tokenizer is where their config points.
    """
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
    if origin in seen:
        return None
    try:
        return _tokenizer_home(ModelSource(origin, "_name_or_path"), (*seen, origin))
    except UserError:
        return None


def find_tokenizer(source: ModelSource, given: str | None = None, flag: str = "--tokenizer_name_or_path") -> Tokenizer:
    home = given or _tokenizer_home(source)
    if home is None:
        origin = source.settings.get("_name_or_path")
        gone = f", and {origin}, which its config names, cannot be found" if origin else ""
        raise NoTokenizer(f"{source.label} has no complete tokenizer{gone}. Name one with {flag}.")
    try:
        revision = source.base.revision if home == source.base.name else None
        tokenizer = AutoTokenizer.from_pretrained(home, revision=revision, trust_remote_code=source.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer in {home} does not load: {brief(error)} Name another with {flag}.") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NoTokenizer(f"{home} holds no vocabulary. Name a tokenizer with {flag}.")
    if source.rope_scalings:
        tokenizer.model_max_length = position_limit(source.config)
    if source.record:
        # The format is taken from the record instead, so that flags can change it.
        tokenizer.chat_template = saved_template.without_additions(tokenizer.chat_template)
    return tokenizer


def find_unless_planning(source: ModelSource, given: str | None, flag: str = "--tokenizer_name_or_path") -> Tokenizer:
    """Like `find_tokenizer`, but a plan needs no tokenizer, and gets None if there is none."""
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
    chosen = eos_token or added_token
    if chosen:
        add_token(tokenizer, chosen)
        former = tokenizer.eos_token
        if former != chosen:
            tokenizer.eos_token = chosen
            add_token(tokenizer, former)
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {source.label} has no EOS token. Name one of its tokens with --eos_token.")
    stop_ids = {tokenizer.eos_token_id, *_listed_stop_ids(tokenizer, source)}
    in_config = source.text_settings.get("eos_token_id")
    if not chosen and in_config is not None and stop_ids.isdisjoint(_as_list(in_config)):
        log.warn(
            f"config.json of {source.label} has eos_token_id {in_config}, but the tokenizer's EOS is "
            f"{tokenizer.eos_token_id} ({tokenizer.eos_token}). The tokenizer's is used; --eos_token names another."
        )


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _listed_stop_ids(tokenizer: Tokenizer, source: ModelSource) -> list[int]:
    """Returns the stop ids that the model's generation config and config list."""
    never_endings = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    never_endings.discard(tokenizer.eos_token_id)
    markers = tokenizer.added_tokens_decoder.keys() - never_endings
    stop_ids = []
    for settings in (source.generation_settings, source.text_settings):
        ids = _as_list(settings.get("eos_token_id"))
        # A lone id that is an ordinary word, the BOS or padding is a config's leftover default.
        if len(ids) > 1 or markers.issuperset(ids):
            stop_ids += ids
    return list(dict.fromkeys(stop_ids))


class AnswerEnding(NamedTuple):
    """The tokens that end an answer, after --eos_token or an added token has been applied."""

    stop_ids: tuple[int, ...] = ()  # what the saved model will list
    former: int | None = None  # the EOS that an added token has replaced
    is_new: bool = False  # whether the tokenizer has had to learn the token


def choose_ending(
    tokenizer: Tokenizer | None, source: ModelSource, eos_token: str | None, added_token: str | None
) -> AnswerEnding:
    """Sets the tokenizer's EOS. --eos_token replaces the model's stop ids, and an added token joins a list of them."""
    if tokenizer is None:  # A plan needs no tokenizer.
        return AnswerEnding()
    listed = _listed_stop_ids(tokenizer, source)
    former_eos = tokenizer.eos_token_id
    former_size = len(tokenizer)
    choose_eos(tokenizer, source, eos_token=eos_token, added_token=added_token)
    kept = [] if eos_token or listed == [former_eos] else listed
    return AnswerEnding(
        stop_ids=tuple(dict.fromkeys([*kept, tokenizer.eos_token_id])),
        former=former_eos if added_token and not eos_token else None,
        is_new=len(tokenizer) > former_size,
    )


def padding_id(tokenizer: Tokenizer) -> int:
    """Returns the id for padded tensors and files that other code reads. dschat itself goes by lengths."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def vocabulary_size(tokenizer: Tokenizer | None) -> int:
    return 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1


def same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    return first.get_vocab() == second.get_vocab() and encode(first, PROBE) == encode(second, PROBE)


def any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the markers, and never matches if there are none."""
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def as_text(markers: re.Pattern[str], text: str) -> str:
    """Puts a break inside each marker in the text, so that `tokenize` reads it letter by letter."""
    return markers.sub(lambda marker: marker[0][0] + BREAK + marker[0][1:], text)


def _drop_breaks(backend: Any) -> None:
    """Makes a fast tokenizer drop each break after it has looked for markers, and before any other token."""
    steps = [normalizers.Replace(BREAK, "")]
    if backend.normalizer:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized and token.content.startswith(("<", "[")):
            marker = AddedToken(
                token.content,
                normalized=False,
                special=token.special,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
            )
            backend.add_tokens([marker])


def _reader_of_breaks(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a cached copy of the tokenizer that drops breaks."""
    if tokenizer not in _readers_of_breaks:
        reader = copy.deepcopy(tokenizer)
        _readers_of_breaks[tokenizer] = reader
        if backend := getattr(reader, "backend_tokenizer", None):
            _drop_breaks(backend)
    return _readers_of_breaks[tokenizer]


def tokenize(tokenizer: Tokenizer, texts: Sequence[str], **options: Any) -> Any:
    reader = _reader_of_breaks(tokenizer) if any(BREAK in text for text in texts) else tokenizer
    return reader(list(texts), return_attention_mask=False, verbose=False, **options)


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> list[int]:
    (ids,) = tokenize(tokenizer, [text], add_special_tokens=add_special_tokens)["input_ids"]
    return with_one_bos(tokenizer, ids) if add_special_tokens else ids


def with_one_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Drops a doubled BOS, since a tokenizer adds its BOS even to a text that starts with one."""
    return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id else ids


def decode(tokenizer: Tokenizer, ids: Sequence[int], with_special_tokens: bool = False) -> str:
    return tokenizer.decode(ids, skip_special_tokens=not with_special_tokens, clean_up_tokenization_spaces=False)


def decode_answer(
    tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int], with_special_tokens: bool = False
) -> str:
    """Decodes after the prompt's last token, because sentencepiece drops the space that opens a text."""
    lead = decode(tokenizer, list(prompt[-1:]), with_special_tokens)
    whole = decode(tokenizer, [*prompt[-1:], *answer], with_special_tokens)
    if whole.startswith(lead):
        return whole.removeprefix(lead)
    return decode(tokenizer, answer, with_special_tokens)


def decode_with_tags(
    tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int], stop_ids: Sequence[int]
) -> str:
    """Keeps special tokens such as a thinking marker, but none that only start, end or pad a text."""
    silent = {*stop_ids, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    spoken = [token for token in answer if token not in silent]
    return decode_answer(tokenizer, prompt, spoken, with_special_tokens=True)


def without_closing_eos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def keep_end(tokenizer: Tokenizer, ids: list[int], limit: int) -> list[int]:
    """Drops tokens from the start, but not an opening BOS or CLS."""
    if len(ids) <= limit:
        return ids
    excess = len(ids) - limit
    if limit > 1 and ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id):
        return ids[:1] + ids[1 + excess :]
    return ids[excess:]
