#!/usr/bin/env python3
"""Trains the demo model, and saves it as a transformers checkpoint. See models/README.md."""

from __future__ import annotations

import argparse
import itertools
import random
import time
from pathlib import Path
from typing import Any

import books
import network
import torch
from dialogues import BEGIN, MARKERS, Dialogues
from muon import Muon
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

BATCH_TOKENS, BATCHES_A_STEP = 768, 3  # a batch's activations stay in a CPU's cache
# Most rows are short, which is cheap. The long ones train the indexer and the ratio-128 compressor.
ROW_TOKENS = (96, 192, 384, 96, 192, 96, 192, 96, 384, 96, 192, 768, 96, 192, 384)
PROSE_SHARE, BROKEN_SHARE = 0.35, 0.6
MUON_RATE, ADAM_RATE, EMBEDDING_RATE, WEIGHT_DECAY = 1.2e-3, 3e-3, 4e-2, 0.3
WARM_UP_STEPS, COOL_DOWN_SHARE, SAVE_STEPS = 20, 0.5, 50
IGNORED = -100
DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    ),
)


def train_tokenizer(text: books.Books) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in DEEPSEEK_SPLITS]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    dialogues = Dialogues(text, seed=0)
    samples = text.training.split("\n\n")
    for _ in range(1000):
        for piece, _ in itertools.islice(dialogues.conversation(2000), 7):
            for marker in MARKERS:
                piece = piece.replace(marker, "\n")
            samples.append(piece)
    trainer = trainers.BpeTrainer(
        vocab_size=network.N_VOCAB,
        special_tokens=list(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(samples, trainer)
    return tokenizer


class Batches:
    def __init__(self, text: books.Books, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer = tokenizer
        self.prose: list[int] = tokenizer.encode(text.training).ids
        self.dialogues = Dialogues(text, seed)
        self.random = random.Random(seed)

    def prose_row(self, n_tokens: int) -> tuple[list[int], list[int]]:
        start = self.random.randrange(len(self.prose) - n_tokens)
        labels = self.prose[start : start + n_tokens]
        return [self.tokenizer.token_to_id(BEGIN), *labels[:-1]], labels

    def dialogue_row(self, n_tokens: int) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        labels: list[int] = []
        pieces = self.dialogues.conversation(3 * n_tokens, BROKEN_SHARE)
        while len(ids) <= n_tokens:
            piece, is_reply = next(pieces)
            new = self.tokenizer.encode(piece).ids
            ids += new
            labels += new if is_reply else [IGNORED] * len(new)
        return ids[:n_tokens], labels[1 : n_tokens + 1]

    def draw(self, n_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, labels, and which of them are prose."""
        n_rows = BATCH_TOKENS // n_tokens
        n_prose = int(PROSE_SHARE * n_rows + self.random.random())
        rows = [self.prose_row(n_tokens) for _ in range(n_prose)]
        rows += [self.dialogue_row(n_tokens) for _ in range(n_rows - n_prose)]
        ids, labels = torch.tensor(rows).unbind(1)
        return ids, labels, (torch.arange(n_rows) < n_prose)[:, None].expand_as(ids)


def accumulate(
    model: Any, coach: network.Coach, batch: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """Adds a batch's gradients. Returns the losses of its prose and of its replies."""
    ids, labels, is_prose = (part.to(model.device) for part in batch)
    scored = labels != IGNORED
    logits = model.lm_head(model.model(ids).last_hidden_state[scored])
    losses = torch.nn.functional.cross_entropy(logits, labels[scored], reduction="none")
    ((losses.sum() / BATCH_TOKENS + 0.1 * coach.indexer_loss()) / BATCHES_A_STEP).backward()
    return losses.detach()[is_prose[scored]], losses.detach()[~is_prose[scored]]


def make_optimizers(model: Any) -> tuple[Muon, torch.optim.Optimizer]:
    matrices, others = [], []
    for name, weight in model.named_parameters():
        if "_proj" in name and min(weight.shape[-2:]) >= 128:
            matrices.append(weight)
        elif "embed_tokens" not in name:
            others.append(weight)
    groups = [
        {"params": others, "peak": ADAM_RATE},
        {"params": [model.model.embed_tokens.weight], "peak": EMBEDDING_RATE},
    ]
    return Muon(matrices), torch.optim.Adam(groups, betas=(0.85, 0.98), fused=True)


def train(model: Any, text: books.Books, tokenizer: Tokenizer, out: Path, n_steps: int) -> None:
    """Goes on from the state in `out`, if there is one."""
    muon, adam = make_optimizers(model)
    coach = network.Coach(model)
    state_file, first = out / "state.pt", 0
    if state_file.exists():
        first, weights, muon.velocities, moments = torch.load(state_file, model.device)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)
    batches = Batches(text, tokenizer, seed=first + 1)
    lengths = itertools.cycle(ROW_TOKENS)
    for step in range(first, n_steps):
        results = [
            accumulate(model, coach, batches.draw(next(lengths))) for _ in range(BATCHES_A_STEP)
        ]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        pace = min((step + 1) / WARM_UP_STEPS, 1, (n_steps - step) / (COOL_DOWN_SHARE * n_steps))
        for group in adam.param_groups:
            group["lr"] = pace * group["peak"]
        muon.step(pace * MUON_RATE, WEIGHT_DECAY)
        adam.step()
        model.zero_grad()
        prose, replies = (torch.cat(losses).mean() for losses in zip(*results, strict=True))
        seconds = time.process_time()
        print(f"{step + 1}: {seconds:.0f} s, prose {prose:.3f}, replies {replies:.3f}", flush=True)
        if (step + 1) % SAVE_STEPS == 0 or step + 1 == n_steps:
            state = step + 1, model.state_dict(), muon.velocities, adam.state_dict()
            torch.save(state, out / "state.new")
            (out / "state.new").replace(state_file)
            model.save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="a folder with NUMBER.txt for each book")
    parser.add_argument("out", type=Path, help="the folder for the checkpoint and the texts")
    parser.add_argument("--steps", type=int, default=1150)
    args = parser.parse_args()
    text = books.read(args.books)
    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer_file = args.out / "tokenizer.json"
    if not tokenizer_file.exists():
        train_tokenizer(text).save(str(tokenizer_file))
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = network.create().to("cuda" if torch.cuda.is_available() else "cpu")
    train(model, text, Tokenizer.from_file(str(tokenizer_file)), args.out, args.steps)


if __name__ == "__main__":
    main()
