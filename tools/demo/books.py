"""The public-domain text: plain-text editions from Project Gutenberg, without its notices."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

AESOP = 11339
EBOOK_NUMBERS = (AESOP, 55, 503, 2441, 2591, 3074, 18442)
HELD_OUT_SHARE = 0.03
FABLES = (
    "THE FOX AND THE GRAPES",
    "THE GOOSE THAT LAID THE GOLDEN EGGS",
    "THE MICE IN COUNCIL",
    "THE CROW AND THE PITCHER",
    "THE HARE AND THE TORTOISE",
    "THE DOG AND THE SHADOW",
    "THE DOG IN THE MANGER",
    "THE PEACOCK AND THE CRANE",
    "THE CRAB AND HIS MOTHER",
    "THE BOY AND THE NETTLES",
    "THE FIR-TREE AND THE BRAMBLE",
    "THE GNAT AND THE BULL",
)


@dataclass(frozen=True)
class Books:
    training: str
    held_out: str
    fables: list[str]


def body(path: Path) -> str:
    text = path.read_text(encoding="utf-8", errors="ignore")
    found = re.search(
        r"\*\*\* ?START OF.*?\n(.*?)\n(End of (the )?Project|\*\*\* ?END)", text, re.DOTALL
    )
    if not found:
        raise SystemExit(f"{path} is not a Project Gutenberg text")
    return found[1]


def paragraphs(text: str) -> list[str]:
    """Unwrapped prose, with no headings, contents or captions."""
    unwrapped = (" ".join(part.replace("_", "").split()) for part in re.split(r"\n\s*\n", text))
    return [p for p in unwrapped if re.search(r"[a-z].*[.!?:][\"']?$", p) and p[0] not in "[("]


def fable(aesop: str, title: str) -> str:
    start = aesop.rindex(f"\n\n\n{title}\n\n\n") + len(title) + 6
    return "\n\n".join(paragraphs(aesop[start : aesop.index("\n\n\n\n", start)]))


def read(folder: Path) -> Books:
    """Holds out a stretch from late in each book."""
    training: list[str] = []
    held_out: list[str] = []
    for number in EBOOK_NUMBERS:
        parts = paragraphs(body(folder / f"{number}.txt"))
        start = int(0.9 * len(parts))
        end = start + int(HELD_OUT_SHARE * len(parts))
        training += parts[:start] + parts[end:]
        held_out += parts[start:end]
    aesop = body(folder / f"{AESOP}.txt")
    fables = [fable(aesop, title) for title in FABLES]
    held_out = [part for part in held_out if not any(part in told for told in fables)]
    return Books("\n\n".join(training), "\n\n".join(held_out), fables)
