"""Chat templates with the habits of well-known families, and small tokenizers to go with them."""

import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

# For the tiny models' own tokenizer.
PLAIN = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
TEMPLATES = {
    # It writes its own BOS, always has a system turn, trims each text, and closes a call with a token of its own.
    "llama": (
        "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
        "<|head|>system<|body|>\n\n{{ messages[0].content | trim if has_system }}"
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}<|eot|>"
        "{% for m in messages[1 if has_system else 0:] %}"
        "<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|body|>{{ '\n\n' }}"
        "{% if m.tool_calls is defined %}{{ m.tool_calls[0].function | tojson }}<|eom|>"
        "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{{ '<|head|>assistant<|body|>\n\n' if add_generation_prompt }}"
    ),
    # Its turns do not end on the EOS, the system text joins the first question, and it knows nothing of tools.
    "gemma": (
        "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        "<|head|>{{ 'model' if m.role == 'assistant' else 'user' }}{{ '\n' }}{{ system if loop.first }}"
        "{{ m.content | trim }}<|eot|>{{ '\n' }}{% endfor %}{{ '<|head|>model\n' if add_generation_prompt }}"
    ),
    # It strips the thinking of earlier turns, gives the last reply an empty one, and has a switch for it.
    "qwen": (
        "{% if tools %}<|head|>tools{{ '\n' }}{{ tools | tojson }}<|eot|>{{ '\n' }}{% endif %}"
        "{% for m in messages %}<|head|>{{ m.role }}{{ '\n' }}{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "<think>{{ '\n' }}{{ parts[0].replace('<think>', '') | trim if parts | length > 1 }}{{ '\n</think>\n\n' }}"
        "{% endif %}{{ parts[-1] | trim }}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}<|eot|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant{{ '\n' }}"
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"
    ),
    # Its prompt opens the thinking, which it drops from every finished reply.
    "reasoner": (
        "{% for m in messages %}<|head|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}"
        "{{ '<|head|>assistant:<think>\n' if add_generation_prompt }}"
    ),
}
MARKERS = ["<|head|>", "<|body|>", "<|eot|>", "<|eom|>"]


def sentencepiece_like():
    """It adds a BOS, puts a space before a text, and merges across line ends."""
    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": ["\n", *map(chr, range(33, 127))]}
    texts = [f"{first}?\n{second}" for first in tiny.WORDS for second in tiny.WORDS]
    pieces.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False, **options))
    pieces.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=pieces, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def tokenizer(template, vocabulary="tiny-neox"):
    own = sentencepiece_like() if vocabulary == "sentencepiece" else tiny.tokenizer(vocabulary)
    own.add_special_tokens({"extra_special_tokens": MARKERS})
    own.chat_template = TEMPLATES.get(template)
    return own


def model(folder, template, vocabulary="tiny-neox", make=tiny.language_model, **changes):
    own = tokenizer(template, vocabulary)
    make(folder, **{"eos_token_id": own.eos_token_id, "vocab_size": 312} | changes)
    own.save_pretrained(folder)
    return str(folder)


def say(*texts, system=None):
    """The user speaks first."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def prompt_ids(own, messages, **options):
    return own.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
