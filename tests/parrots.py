"""Tiny models that have learned some texts by heart, and so write what a chat template teaches. It uses no dschat."""

import os

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def tokenizer(template, special, tags=(), texts=(), **options):
    """The first special token is the EOS. Its merges are learned from the `texts`, so that those take few tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], chat_template=template, **options)


def train(folder, tokenizer, lessons, steps=300):
    """A lesson is a list of texts: the prompt, a turn, what follows that, the next turn, and so on.

    It stops once it knows them all. Lessons that part from one prompt take all the `steps`.
    """
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, bos_token_id=None, **shape)
    model = LlamaForCausalLM(config)
    rows = []
    for lesson in lessons:
        parts = [tokenizer.encode(text, add_special_tokens=False) for text in lesson]
        labels = [token if number % 2 else -100 for number, part in enumerate(parts) for token in part]
        rows.append((torch.tensor([sum(parts, [])]), torch.tensor([labels])))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, steps)
    for _ in range(steps):
        losses = [model(ids, labels=labels).loss for ids, labels in rows]
        if max(losses) < 0.01:
            break
        sum(loss * (labels >= 0).sum() for loss, (_, labels) in zip(losses, rows, strict=True)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.lm_head.weight.data *= 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return os.fspath(folder)


def lesson(tokenizer, messages, turns, **options):
    """An episode in which the assistant writes these `turns`, with what the template writes before each."""

    def prompt(count):
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=True, **options)

    places = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    texts = [prompt(places[0]), turns[0]]
    for place, earlier, turn in zip(places[1:], turns, turns[1:], strict=False):
        before, found, between = prompt(place).rpartition(earlier)
        assert found, (before, earlier)
        texts += [between, turn]
    return texts
