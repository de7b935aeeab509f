"""Each algorithm in plain, padded transformers and torch, to be read beside its paper. It imports nothing of dschat.

Per-token tensors are [rows, tokens - 1]: entry t belongs to token t + 1, and `mask` marks the entries that count.
"""

import copy
import math
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

EOS = 0


def padded(texts):
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    return ids, torch.arange(ids.shape[1]) < torch.tensor([len(text) for text in texts])[:, None]


def mask_from(starts, texts):
    return padded(texts)[1][:, 1:] & (torch.arange(1, max(map(len, texts))) >= torch.tensor(starts)[:, None])


def first_difference(chosen, rejected):
    return next((t for t, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None) or min(
        len(chosen), len(rejected)
    )


class Policy(nn.Module):
    def __init__(self, folder, temperature=1.0):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.temperature = temperature

    def distributions(self, texts):
        ids, real = padded(texts)
        return (self.model(ids, attention_mask=real).logits[:, :-1] / self.temperature).log_softmax(2)

    def forward(self, texts):
        return self.distributions(texts).gather(2, padded(texts)[0][:, 1:, None])[..., 0]

    def features(self, texts):
        ids, real = padded(texts)
        return self.model.base_model(ids, attention_mask=real)[0][:, :-1].detach()


class Scorer(nn.Module):
    """A value at every token, from a folder in DeepSpeed-Chat's layout."""

    def __init__(self, folder):
        super().__init__()
        self.model = AutoModel.from_config(AutoConfig.from_pretrained(folder)).eval()
        self.v_head = nn.Linear(self.model.config.hidden_size, 1, bias=False)
        stored = torch.load(Path(folder, "pytorch_model.bin"))
        self.load_state_dict({name.replace("rwtransformer.", "model."): tensor for name, tensor in stored.items()})

    def forward(self, texts):
        ids, real = padded(texts)
        return self.v_head(self.model(ids, attention_mask=real)[0])[..., 0]


class Trainer:
    """AdamW with a schedule and a clip. `history` has each update's clipped gradients and the weights after it."""

    def __init__(self, model, flags, updates, drawn, prefix=""):
        own = SimpleNamespace(**{name.removeprefix(prefix): v for name, v in vars(flags).items() if prefix in name})
        if own.lora_dim:
            self.add_adapters(model, own, flags, drawn)
        self.model, self.flags, self.updates, self.history = model, flags, updates, []
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups = [
            {"params": [parameter], "peak": own.lora_learning_rate if "lora_" in name else own.learning_rate}
            | {"weight_decay": own.weight_decay if parameter.ndim == 2 else 0}
            for name, parameter in self.trained.items()
        ]
        self.adamw = torch.optim.AdamW(groups, betas=tuple(flags.adam_betas))

    @staticmethod
    def add_adapters(model, own, flags, drawn):
        """LoRA (Hu et al. 2021). The down matrices are random, so they are taken from the run under test."""
        linear = [name for name, module in model.model.named_modules() if isinstance(module, nn.Linear)]
        targets = [name for name in linear if "layers." in name and own.lora_module_name in name]
        inject_adapter_in_model(
            LoraConfig(r=own.lora_dim, lora_alpha=flags.lora_alpha, target_modules=targets), model.model
        )
        for name, parameter in model.named_parameters():
            always = "lora_" in name or "v_head" in name
            parameter.requires_grad_(always or not (flags.only_optimize_lora or "base_layer.weight" in name))
            if "lora_A" in name:
                parameter.data.copy_(drawn[name])

    def share_of_peak_rate(self):
        flags, done = self.flags, len(self.history)
        warmup = flags.num_warmup_steps if flags.warmup_ratio is None else math.ceil(flags.warmup_ratio * self.updates)
        if flags.lr_scheduler_type == "constant":
            return 1
        if done < warmup:
            return done / warmup
        progress = (done - warmup) / (self.updates - warmup)
        return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[flags.lr_scheduler_type]

    def step(self, loss):
        self.adamw.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.trained.values(), self.flags.max_grad_norm or math.inf)
        for group in self.adamw.param_groups:
            group["lr"] = group["peak"] * self.share_of_peak_rate()
        self.adamw.step()
        self.history.append({
            "loss": loss.item(), "grad_norm": norm.item(),
            "gradients": {name: parameter.grad.clone() for name, parameter in self.trained.items()},
            "weights": {name: parameter.detach().clone() for name, parameter in self.trained.items()},
        })  # fmt: skip


# Steps 1 and 2 and DPO. A row is (prompt, chosen, rejected), and every update takes all the rows.


def train_on_rows(model, loss, flags, rows, drawn):
    assert flags.per_device_train_batch_size * flags.gradient_accumulation_steps == len(rows)
    trainer = Trainer(model, flags, flags.max_steps or flags.num_train_epochs, drawn["model"])
    if flags.dropout != 0 and model.model.config.attention_dropout:
        model.train()
    for _ in range(trainer.updates):
        trainer.step(loss())
    return {"model": trainer.history}


def sft(flags, rows, drawn):
    model = Policy(flags.model_name_or_path)
    texts = [(prompt + chosen + [EOS])[: flags.max_seq_len] for prompt, chosen, _ in rows]
    mask = mask_from(
        [len(prompt) if flags.answer_only_loss or flags.loss_on != "all" else 1 for prompt, _, _ in rows], texts
    )
    return train_on_rows(model, lambda: -model(texts)[mask].mean(), flags, rows, drawn)


def reward(flags, rows, drawn):
    """Bradley-Terry (Ouyang et al. 2022), averaged over the positions from the first difference on."""
    model = Scorer(flags.model_name_or_path)

    def pair_loss(prompt, *answers):
        chosen, rejected = ((prompt + answer)[: flags.max_seq_len] for answer in answers)
        good, bad = model([chosen, rejected])
        positions = range(first_difference(chosen, rejected), max(len(chosen), len(rejected)))
        margins = [good[min(t, len(chosen) - 1)] - bad[min(t, len(rejected) - 1)] for t in positions]
        return -F.logsigmoid(torch.stack(margins)).mean()

    return train_on_rows(model, lambda: torch.stack([pair_loss(*row) for row in rows]).mean(), flags, rows, drawn)


def dpo(flags, rows, drawn):
    """Rafailov et al. 2023, equation 7, with the label noise of conservative DPO; and IPO and SimPO, on means."""
    if flags.preference_loss == "kto":
        return kto(flags, rows, drawn)
    model, reference = Policy(flags.model_name_or_path), Policy(flags.model_name_or_path)
    texts = [(prompt + answer + [EOS])[: flags.max_seq_len] for prompt, *answers in rows for answer in answers]
    mask = mask_from([len(prompt) for prompt, *answers in rows for _ in answers], texts)

    def loss():
        logprobs = model(texts)
        ratios = logprobs if flags.preference_loss == "simpo" else logprobs - reference(texts).detach()
        lengths = 1 if flags.preference_loss == "dpo" else mask.sum(1)
        chosen, rejected = ((ratios * mask).sum(1) / lengths).view(-1, 2).T
        margin, noise = flags.beta * (chosen - rejected), flags.label_smoothing
        if flags.preference_loss == "simpo":
            margin = margin - flags.simpo_gamma
        terms = -((1 - noise) * F.logsigmoid(margin) + noise * F.logsigmoid(-margin))
        if flags.preference_loss == "ipo":
            terms = (chosen - rejected - 1 / (2 * flags.beta)) ** 2
        return terms.mean() - flags.sft_weight * logprobs[::2][mask[::2]].mean()

    return train_on_rows(model, loss, flags, rows, drawn)


def kto(flags, pairs, drawn):
    """Ethayarajh et al. 2024. Each prompt is mismatched with the answer of the row before it in the epoch's order."""
    model, reference = Policy(flags.model_name_or_path), Policy(flags.model_name_or_path)
    rows = [(prompt, answer + [EOS], not place) for prompt, *answers in pairs for place, answer in enumerate(answers)]
    orders = (np.random.RandomState([1234, epoch]).permutation(len(rows)) for epoch in range(99))

    def sums(prompts, answers):
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        mask = mask_from([len(prompt) for prompt in prompts], texts)
        return (model(texts) * mask).sum(1), (reference(texts).detach() * mask).sum(1), mask.sum(1)

    def loss():
        prompts, answers, labels = zip(*(rows[index] for index in next(orders)), strict=True)
        now, start, _ = sums(prompts, answers[-1:] + answers[:-1])
        baseline = (now - start).mean().detach().clamp(min=0)
        (now, start, lengths), is_good = sums(prompts, answers), torch.tensor(labels)
        good = (flags.desirable_weight or 1) * (1 - torch.sigmoid(flags.beta * (now - start - baseline)))
        bad = (flags.undesirable_weight or 1) * (1 - torch.sigmoid(flags.beta * (baseline - now + start)))
        return torch.where(is_good, good, bad).mean() - flags.sft_weight * now[is_good].sum() / lengths[is_good].sum()

    return train_on_rows(model, loss, flags, rows, drawn)


# Step 3.


def drawn_token(logprobs, uniform, flags):
    """The inverse of the distribution function, over the tokens that top-k and then top-p leave."""
    if flags.greedy:
        return int(logprobs.argmax())
    probs = logprobs.exp()
    ranked = probs.argsort(descending=True)[: flags.top_k or None]
    before = (probs[ranked].cumsum(0) - probs[ranked]) / probs[ranked].sum()
    kept = ranked[before < flags.top_p] if flags.top_p < 1 else ranked
    cdf = torch.zeros_like(probs).index_copy(0, kept, probs[kept]).cumsum(0)
    return int((cdf <= uniform * cdf[-1]).sum())


def gae(rewards, values, gamma, lam):
    """Schulman et al. 2016, equation 16, for one answer."""
    advantages, later, next_value = [], 0, 0
    for reward, value in zip(rewards.flip(0), values.flip(0), strict=True):
        later, next_value = reward + gamma * next_value - value + gamma * lam * later, value
        advantages.insert(0, later)
    return torch.stack(advantages)


def group_advantages(estimator, scores, kls, kl_ctl, scale="group"):
    """For one prompt's answers. RLOO is Ahmadian et al. 2024; GRPO is Shao et al. 2024, with the KL in the reward."""
    if estimator == "grpo":
        scores = scores.double()
        deviation = scores.std() + 1e-6 if scale == "group" else 1
        return ((scores - scores.mean()) / deviation).float() - kl_ctl * (kls - kls.mean())
    returns = scores - kl_ctl * kls
    return torch.stack([own - torch.cat([returns[:n], returns[n + 1 :]]).mean() for n, own in enumerate(returns)])


class LinearCritic(nn.Module):
    """Where there is no reward model to start a critic from: a line through the actor's standardised features."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, features):
        return (features - self.mean) / self.deviation @ self.weight + self.bias


class Rlhf:
    """PPO (Schulman et al. 2017) with the KL penalty of Ziegler et al. 2019, or RLOO or GRPO in place of its critic."""

    def __init__(self, flags, drawn, function, after_turn=lambda turn: []):
        """`after_turn` gives the tokens that tools answer a turn with; none if it calls none."""
        self.after_turn, self.sampler_error = after_turn, getattr(flags, "sampler_error", 0)
        self.flags, self.function, self.kl_ctl, self.prompts_seen = flags, function, flags.kl_ctl, 0
        self.actor = Policy(flags.actor_model_name_or_path, flags.temperature)
        self.reference = copy.deepcopy(self.actor)
        teacher = flags.teacher_model_name_or_path
        self.teacher = Policy(teacher, flags.temperature) if teacher else None
        self.judge = Scorer(flags.critic_model_name_or_path) if flags.critic_model_name_or_path else None
        self.trainers = {"actor": Trainer(self.actor, flags, flags.max_steps, drawn["actor"], "actor_")}
        self.critic, self.lam = None, flags.lam if flags.lam is not None else 0.95 if self.judge else 1.0
        if flags.advantage_estimator == "gae":
            self.critic = copy.deepcopy(self.judge) or LinearCritic(self.actor.model.config.hidden_size)
            if not self.judge:
                own = {"critic_learning_rate": flags.value_head_learning_rate, "critic_lora_dim": 0}
                flags = SimpleNamespace(**vars(flags) | own)
            self.trainers["critic"] = Trainer(self.critic, flags, flags.max_steps, drawn["critic"], "critic_")

    def values(self, texts):
        return self.critic(texts)[:, :-1] if self.judge else self.critic(self.actor.features(texts))

    def by_model(self, prompt, answer):
        words = answer[:-1] if answer[-1] == EOS else answer
        return float(self.judge([prompt + words])[0, -1]) if self.judge else 0

    def score(self, prompt, answer):
        """None if nothing scores it."""
        flags, turns = self.flags, self.turns(answer)
        words = answer[:-1] if answer[-1] == EOS else answer
        by_model = self.by_model(prompt, answer)
        by_functions = self.function(words) if flags.reward_function else [0]
        weighted = zip(flags.reward_weights or [1] * 9, np.atleast_1d(by_functions), strict=False)
        if not (parts := [weight * part for weight, part in weighted if part is not None]) and not self.judge:
            return None
        limit, by_function = flags.clip_reward_value, sum(parts)
        score = (
            np.clip(by_model + by_function, -limit, limit)
            if limit
            else np.clip(by_model, self.centre - 5, self.centre + 5) + by_function
        )
        if (excess := len(answer) - flags.max_answer_seq_len + flags.overlong_tokens) > 0:
            score -= excess / flags.overlong_tokens
        stopped = answer[-1] == EOS and not self.after_turn([answer[t] for t in turns[-1]])
        return float(score) - (0 if stopped else flags.missing_eos_penalty or 0)

    def turns(self, answer):
        """The places of each turn's tokens. Between two turns stand the tools' tokens, and nothing else."""
        turns, t = [[]], 0
        while t < len(answer):
            turns[-1].append(t)
            t += 1
            if answer[t - 1] == EOS and t < len(answer):
                forced = self.after_turn([answer[at] for at in turns[-1]])
                assert forced and answer[t : t + len(forced)] == forced
                turns, t = [*turns, []], t + len(forced)
        return turns

    def check_draws(self, answered):
        flags, size = self.flags, self.flags.samples_per_prompt
        for row, (prompt, answer) in enumerate(answered):
            seed = [flags.seed, self.prompts_seen + row // size, row % size]
            uniforms = np.random.default_rng(seed).random(flags.max_answer_seq_len, dtype=np.float32)
            distributions = self.actor.distributions([prompt + answer])[0, len(prompt) - 1 :]
            assert len(answer) <= flags.max_answer_seq_len
            assert all(
                answer[t] == drawn_token(distributions[t], uniforms[t], flags) for t in sum(self.turns(answer), [])
            )
            assert len(answer) == flags.max_answer_seq_len or answer[-1] == EOS
        self.prompts_seen += len(answered) // size

    @staticmethod
    def of_chosen(per_token, samples):
        return torch.cat([row[sample.chosen] for row, sample in zip(per_token, samples, strict=True)])

    @torch.no_grad()
    def experience(self, answered):
        """What is known of each (prompt, answer) under the weights that sampled it."""
        self.check_draws(answered)
        texts, samples = [prompt + answer for prompt, answer in answered], []
        if not hasattr(self, "centre"):  # of the reward model's clip: the mean of its first scores
            self.centre = np.mean([self.by_model(*pair) for pair in answered])
        for text, (prompt, answer) in zip(texts, answered, strict=True):
            chosen = torch.tensor(sum(self.turns(answer), [])) + len(prompt) - 1
            old, reference, teacher = (
                m([text])[0, chosen] for m in (self.actor, self.reference, self.teacher or self.actor)
            )
            sample = SimpleNamespace(text=text, chosen=chosen, old=old, kl=old - reference, taught=teacher - old)
            sample.score, sample.advantage = self.score(prompt, answer), torch.tensor(0.0)
            samples.append(sample)
        if isinstance(self.critic, LinearCritic) and not hasattr(self.critic, "mean"):
            features = self.of_chosen(self.actor.features(texts), samples)
            self.critic.mean, self.critic.deviation = features.mean(0), features.std(0, correction=0)
            returns = [
                0 * s.old if s.score is None else gae(self.rewards(s), 0 * s.old, self.flags.gamma, 1) for s in samples
            ]
            self.critic.bias.fill_(torch.cat(returns).mean())
        for first in range(0, len(samples), self.flags.samples_per_prompt):
            group = samples[first : first + self.flags.samples_per_prompt]
            if self.critic:
                for sample in group:
                    sample.values = self.values([sample.text])[0, sample.chosen]
            elif len(group := [sample for sample in group if sample.score is not None]) > 1:
                scores, kls = torch.tensor([[s.score, s.kl.sum()] for s in group]).T
                estimator, scale = self.flags.advantage_estimator, self.flags.advantage_scale
                for sample, own in zip(
                    group, group_advantages(estimator, scores, kls, self.kl_ctl, scale), strict=True
                ):
                    sample.advantage = own
        return samples

    def rewards(self, sample):
        return F.pad(torch.tensor([sample.score]), (len(sample.kl) - 1, 0)) - self.kl_ctl * sample.kl

    def advantages_and_returns(self, sample):
        if sample.score is None:
            return 0 * sample.values, sample.values
        advantages = gae(self.rewards(sample), sample.values, self.flags.gamma, self.lam)
        return advantages, advantages + sample.values

    def critic_loss(self, new, old, returns):
        near = old + (new - old).clamp(-self.flags.cliprange_value, self.flags.cliprange_value)
        return torch.maximum((new - returns) ** 2, (near - returns) ** 2).mean() / 2

    def actor_loss(self, new, old, advantages):
        ratio = (new - old).exp()
        clipped = ratio.clamp(1 - self.flags.cliprange, 1 + (self.flags.cliprange_high or self.flags.cliprange))
        return -torch.minimum(ratio * advantages, clipped * advantages).mean()

    def gspo_loss(self, new, old, advantages, lengths):
        """An answer is one action, with the mean of its log-probs."""
        answers = ([part.mean() for part in values.split(lengths)] for values in (new, old, advantages))
        return self.actor_loss(*map(torch.stack, answers))

    def cispo_loss(self, new, old, advantages):
        """The ratio is a weight with no gradient, and is capped only from above."""
        weights = (new - old).exp().clamp(max=1 + (self.flags.cliprange_high or 4)).detach()
        return -(weights * advantages * new).mean()

    def update(self, samples, number, blocks):
        flags, texts = self.flags, [sample.text for sample in samples]
        lengths = [len(sample.old) for sample in samples]
        if self.critic:
            advantages, returns = map(torch.cat, zip(*map(self.advantages_and_returns, samples), strict=True))
            old = torch.cat([sample.values for sample in samples])
            self.trainers["critic"].step(self.critic_loss(self.of_chosen(self.values(texts), samples), old, returns))
        else:
            advantages = torch.cat([sample.advantage.expand(len(sample.old)) for sample in samples])
        if number <= flags.critic_warmup_steps:
            return
        if flags.whiten_advantages:
            counts = torch.cat([torch.full_like(s.old, s.score is not None) for s in samples]).bool()
            advantages = counts * (advantages - advantages[counts].mean()) / advantages[counts].std(correction=0)
        if self.teacher:
            advantages = advantages + torch.cat([sample.taught for sample in samples])
        new, old = self.of_chosen(self.actor(texts), samples), torch.cat([sample.old for sample in samples])
        if flags.sampler_weight_cap:  # A weight is positive, so it may as well scale the advantage.
            sampler = (1 + self.sampler_error) * old + self.sampler_error
            advantages = advantages * (old - sampler).exp().clamp(max=flags.sampler_weight_cap)
        if hasattr(samples[0], "drawn_at"):
            advantages = advantages * (old - torch.cat([s.drawn_at for s in samples])).exp().clamp(max=2)
        if flags.policy_loss == "gspo":
            loss = self.gspo_loss(new, old, advantages, lengths)
        else:
            loss = (self.cispo_loss if flags.policy_loss == "cispo" else self.actor_loss)(new, old, advantages)
        if flags.unsupervised_dataset_name:
            assert len(blocks) == len(samples)
            loss = loss - flags.unsup_coef * self.actor(blocks).mean()
        self.trainers["actor"].step(loss)
        if flags.target_kl:
            kl = sum(float(sample.kl.sum()) for sample in samples) / len(samples)
            self.kl_ctl *= 1 + np.clip(kl / flags.target_kl - 1, -0.2, 0.2) / 2


def rlhf(flags, rollouts, drawn, function, blocks, *after_turn):
    """`rollouts` has, by the number of the update, each (prompt, answer) that was sampled just before it."""
    run, queue, size = Rlhf(flags, drawn, function, *after_turn), [], flags.per_device_training_batch_size
    per_round = flags.per_device_generation_batch_size * flags.generation_batches * flags.samples_per_prompt
    for number in range(1, flags.max_steps + 1):
        fresh = run.experience(rollouts[number]) if number in rollouts else []
        while len(queue) < flags.gradient_accumulation_steps:
            round, fresh = fresh[:per_round], fresh[per_round:]
            assert len(round) == per_round
            queue += [round[first : first + size] for first in range(0, per_round, size)] * flags.ppo_epochs
        assert not fresh
        run.update(sum(queue[: flags.gradient_accumulation_steps], []), number, blocks)
        del queue[: flags.gradient_accumulation_steps]
    return {role: trainer.history for role, trainer in run.trainers.items()}


@torch.no_grad()
def draw_a_round(actor, flags, rows):
    """Each unfinished row draws up to --round_tokens more, and notes the log-prob at which it drew each."""
    for row in rows:
        for _ in range(flags.round_tokens):
            if not row.has_ended:
                logprobs = actor.distributions([row.prompt + row.answer + [EOS]])[0, -1]
                row.answer.append(drawn_token(logprobs, row.uniforms[len(row.answer)], flags))
                row.drawn_at.append(logprobs[row.answer[-1]])
                row.has_ended = row.answer[-1] == EOS or len(row.answer) == flags.max_answer_seq_len


def rlhf_with_carry_over(flags, prompts, drawn, function):
    """It writes its own answers to `prompts`, which are in the run's order. An update is one batch of whole groups."""
    run, groups, trained, wanted = Rlhf(flags, drawn, function), [], [], flags.per_device_generation_batch_size
    run.check_draws, upcoming = lambda _: None, enumerate(prompts)

    def new_row(prompt, *seed):
        uniforms = np.random.default_rng([flags.seed, *seed]).random(flags.max_answer_seq_len, dtype=np.float32)
        return SimpleNamespace(prompt=prompt, uniforms=uniforms, answer=[], drawn_at=[], has_ended=False)

    for number in range(1, flags.max_steps + 1):
        while len(ended := [group for group in groups if all(row.has_ended for row in group)]) < wanted:
            for index, prompt in islice(upcoming, wanted):
                groups.append([new_row(prompt, index, n) for n in range(flags.samples_per_prompt)])
            draw_a_round(run.actor, flags, sum(groups, []))
        groups = [group for group in groups if not any(group is taken for taken in ended[:wanted])]
        rows = sum(ended[:wanted], [])
        trained.append([(row.prompt, row.answer) for row in rows])
        samples = run.experience(trained[-1])
        for sample, row in zip(samples, rows, strict=True):
            sample.drawn_at = torch.stack(row.drawn_at)
        run.update(samples, number, None)
    return {role: trainer.history for role, trainer in run.trainers.items()}, trained
