"""Reasoning between tags, before the answer. Later in an answer the same tags are only text."""

from dataclasses import dataclass

from inference.text.speech.parts import Reasoning
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner


@dataclass(frozen=True)
class Tags:
    open: str
    close: str
    label: str = ""  # which follows `open`

    def rule(self, rules: Rules, is_open: bool) -> str:
        rest = rf"{rules.through(self.close)} /\n{{1,2}}/?"
        return rest if is_open else f"({rules.marker(self.open)} {rules.text(self.label)} {rest})?"


TAGS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"), Tags("<|channel>", "<channel|>", "thought"))


def read_thinking(scan: Scanner) -> Reading[None]:
    opened = yield from scan.take(*(tags.open for tags in TAGS))
    for tags in TAGS:
        if tags.open == opened:
            if tags.label:
                yield from scan.take(tags.label)
            yield from scan.skip_space()
            yield from scan.until(tags.close, into=Reasoning, trim=True)
            yield from scan.skip_space()
