"""Real English of mixed length that every Python has at hand: the language reference, as `help()` shows it."""

import random
import re
from pydoc_data.topics import topics


def passages(count: int, seed: int = 0) -> list[str]:
    """Its paragraphs as they come, from a sentence to half a page."""
    blocks = {" ".join(block.split()) for text in topics.values() for block in text.split("\n\n")}
    prose = sorted(block for block in blocks if re.match(r"[A-Z]\w* \w+.*\.$", block))
    return random.Random(seed).sample(prose, count)


def with_shared_prefix(count: int, seed: int = 0) -> list[str]:
    """Prompts as in few-shot work: the same 150 words, then about 37 of their own."""
    words = " ".join(passages(3 * count, seed)).split()
    prefix, chance = words[:150], random.Random(seed)
    return [" ".join(prefix + words[150 + 60 * i :][: chance.randint(15, 55)]) for i in range(count)]
