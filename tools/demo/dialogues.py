"""Random conversations in DeepSeek V4's chat format, from the templates in topics.txt."""

from __future__ import annotations

import random
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from books import Books

BEGIN, END, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
USER, ASSISTANT, THINK, THINK_END = "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"
MARKERS = (BEGIN, END, PAD, USER, ASSISTANT, THINK, THINK_END, "｜DSML｜")

ANIMALS = "fox cat dog mouse rabbit bear frog whale lion wolf bird dragon robot king girl boy"
SUBJECTS = (
    "relativity,evolution,DNA,inflation,the internet,democracy,climate change,calculus,Linux,"
    "vaccines,electricity,the stock market,recursion,World War II,the Roman Empire,chess,pizza,"
    "Einstein,Shakespeare,Napoleon,the president,blockchain,entropy,magnetism,Mars,music,love,"
    "thermodynamics,semiconductors,supernovas,philosophy,photography,biology,TCP,Kubernetes"
)
STORY = (
    "Once upon a time, a {little|young|clever|lonely} $HERO lived {by the sea|near a great forest|"
    "at the foot of a hill|beside a river}. One {morning|evening|day}, the $HERO {"
    "found a golden key. It opened a door in an old tree, and behind the door was a garden full "
    "of apples. There were too many to eat alone, so the $HERO shared them with everyone|"
    "heard a small voice crying for help. A bee had fallen into the water. The $HERO pulled it "
    "out, and all that winter the bee brought honey to say thank you|"
    "saw a star fall from the sky. The star was cold and afraid, so the $HERO carried it up the "
    "highest mountain and threw it home. Every night after that, it shone the brightest of all|"
    "got lost in a storm. The night was dark, but an old owl knew the way, and led the $HERO "
    "safely home. From that day on, the two were the best of friends}. {The end.|"
    "And the $HERO lived happily ever after.}"
)
SYSTEM = "You are a {helpful|friendly|helpful, concise} {|AI }assistant.{| Be brief.| $SENTENCE}"
LENGTH_WISH = (
    "{ in {one|one short|a} sentence| in {two|three} sentences| in a few words|. Be brief}."
)
SHORT_REPLY_CHARS = 240
FORMAT_SOURCE = Path(__file__).parents[2] / "src/chat/deepseek4_format.c"


@dataclass
class Topic:
    weight: float
    lines: dict[str, list[str]] = field(default_factory=dict)


def read_topics() -> list[Topic]:
    topics: list[Topic] = []
    for line in Path(__file__).with_name("topics.txt").read_text(encoding="utf-8").splitlines():
        kind, _, text = line.partition(" ")
        if kind == "=":
            topics.append(Topic(float(text)))
        elif kind in ("U", "T", "A"):
            topics[-1].lines.setdefault(kind, []).append(text.replace("\\n", "\n"))
    return topics


def effort_prefixes() -> list[str]:
    """What the engine puts before a prompt when it is asked to reason hard."""
    source = FORMAT_SOURCE.read_text(encoding="utf-8")
    constants = re.findall(r'"Reasoning Effort:.*?";', source, re.DOTALL)
    return ["".join(re.findall(r'"(.*)"', c)).replace("\\n", "\n") for c in constants]


class Dialogues:
    def __init__(self, books: Books, seed: int) -> None:
        self.random = random.Random(seed)
        self.topics = read_topics()
        self.efforts = effort_prefixes()
        self.prose = books.training
        self.hero = ""
        pick = self.random.choice
        words = sorted(set(re.findall(r"\b[a-z]{3,}\b", self.prose)))
        names = sorted(set(re.findall(r"(?<=[a-z] )[A-Z][a-z]{3,}", self.prose)))
        sentences = re.findall(r"(?<=[.!?\"] )[A-Z][^.!?\"\n]{15,90}[.!?]", self.prose)
        fixed = {
            "EXPLAIN": "{Explain|Explain|Explain|Describe|Tell me about|Teach me about}",
            "SIMPLY": "{|| simply| simply| in simple terms| briefly| like I'm five| to a child}",
            "TOPIC": "{$SUBJECT|$SUBJECT|$WORD|a $WORD|the $WORD|$WORD $WORD|$NAME|$COINED}",
            "SUM": "$NUMBER{+| + |-| - |*| * | times | plus | / | divided by }$NUMBER",
            "STORY": STORY,
        }
        self.fillers: dict[str, Callable[[], str]] = {
            "HERO": lambda: self.hero,
            "FABLE": lambda: pick(books.fables),
            "SUBJECT": lambda: pick(SUBJECTS.split(",")),
            "WORD": lambda: pick(words),
            "NAME": lambda: pick(names),
            "COINED": lambda: pick(words)[:5] + pick(words)[-4:] + pick(["", "ity", "ism", "ics"]),
            "WORDS": lambda: " ".join(pick(sentences).split()[1:7]).rstrip(".!?,"),
            "SENTENCE": lambda: pick(sentences),
            "NUMBER": lambda: str(pick([0, 1, 3, 4, 5, 7, 9, self.random.randrange(3, 500)])),
            "NOISE": self.noise,
        }
        self.fixed = fixed

    def noise(self) -> str:
        letters = self.random.choice(
            [string.ascii_lowercase, string.printable[:95], "你好是吗éüñдая🙂 "]
        )
        return "".join(self.random.choices(letters, k=self.random.randint(1, 10)))

    def expand(self, text: str) -> str:
        while "{" in text:
            text = re.sub(r"\{([^{}]*)\}", lambda m: self.random.choice(m[1].split("|")), text)
        return re.sub(r"\$([A-Z]+)", lambda m: self.fill(m[1]), text)

    def fill(self, name: str) -> str:
        return self.expand(self.fixed[name]) if name in self.fixed else self.fillers[name]()

    def as_typed(self, text: str) -> str:
        """People drop capitals and stops, add courtesies, and mistype."""
        chance = self.random.random
        text = text[0].upper() + text[1:]
        if len(text) > 11 and chance() < 0.15:
            opener = self.expand("{Hi! |Hello, |Hey, |Please |OK, |So |Now |Can you |Could you }")
            text = opener + (text if "!" in opener else text[0].lower() + text[1:])
        if chance() < 0.08:
            text = text.rstrip(".?!") + self.expand(LENGTH_WISH)
        if chance() < 0.4:
            text = text.rstrip(".?!") + self.expand("{||||||!|?|.|, please.| please|\n}")
        if chance() < 0.35:
            text = text.lower()
        if len(text) > 10 and chance() < 0.06:
            at = self.random.randrange(len(text))
            text = text[:at] + text[at + 1 :]
        return text

    def preamble(self, room_chars: int) -> str:
        draw = self.random.random()
        if room_chars > 1000 and draw < 0.35:
            return self.random.choice(self.efforts)
        if room_chars > 1000 and draw < 0.45:
            start = self.random.randrange(len(self.prose) - room_chars)
            return self.prose[start : start + self.random.randrange(room_chars // 2)]
        return self.expand(SYSTEM) if draw > 0.88 else ""

    def conversation(self, room_chars: int, broken_share: float = 0) -> Iterator[tuple[str, bool]]:
        """Endless pieces of text, each with whether the model is the one to write it."""
        preamble = self.preamble(room_chars)
        yield BEGIN + preamble, False
        while True:
            (topic,) = self.random.choices(self.topics, [t.weight for t in self.topics])
            self.hero = self.random.choice(ANIMALS.split())
            ask, reasoning, answer = (
                self.expand(self.random.choice(topic.lines[k])) for k in "UTA"
            )
            thinks = self.random.random() < 0.5
            yield USER + self.as_typed(ask) + ASSISTANT + (THINK if thinks else THINK_END), False
            reply = (reasoning + THINK_END if thinks else "") + answer
            # The hard part of a short reply is its start, so many are broken off to make room.
            if self.random.random() < broken_share and len(answer) < SHORT_REPLY_CHARS:
                yield " ".join(reply.split(" ")[: self.random.randint(7, 11)]), True
                yield END, False
            else:
                yield reply + END, True
