#!/usr/bin/env python3
"""Writes the calibration and held-out texts, and prints PyTorch's perplexity on the second."""

from __future__ import annotations

import argparse
import itertools
import math
from pathlib import Path

import books
import torch
from dialogues import BEGIN, Dialogues
from tokenizers import Tokenizer
from transformers import DeepseekV4ForCausalLM

WINDOW_TOKENS = 512  # the default of `rorqual perplexity`
N_CALIBRATION_PIECES, PIECE_CHARS = 60, 1500


def calibration_text(text: books.Books) -> str:
    """Prose from all over the training text, and conversations, by turns."""
    dialogues = Dialogues(text, seed=0)
    pieces: list[str] = []
    for start in range(0, len(text.training), len(text.training) // N_CALIBRATION_PIECES):
        pieces += [BEGIN, text.training[start : start + PIECE_CHARS]]
        pieces += [piece for piece, _ in itertools.islice(dialogues.conversation(0), 11)]
    return "".join(pieces)


def perplexity(folder: Path, text: str) -> float:
    model = DeepseekV4ForCausalLM.from_pretrained(folder, experts_implementation="eager")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = torch.tensor(tokenizer.encode(text).ids)
    begin = torch.tensor([tokenizer.token_to_id(BEGIN)])
    total = 0.0
    with torch.no_grad():
        for labels in ids.split(WINDOW_TOKENS - 1):
            logits = model(torch.cat([begin, labels[:-1]])[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
    return math.exp(total / len(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path)
    parser.add_argument("checkpoint", type=Path, help="the texts are written here too")
    args = parser.parse_args()
    text = books.read(args.books)
    (args.checkpoint / "calibration.txt").write_text(calibration_text(text), encoding="utf-8")
    (args.checkpoint / "held-out.txt").write_text(text.held_out, encoding="utf-8")
    print(f"{'PyTorch':20}perplexity {perplexity(args.checkpoint, text.held_out):.4f}")


if __name__ == "__main__":
    main()
