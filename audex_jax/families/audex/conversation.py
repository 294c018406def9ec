"""A conversation's prompt, in ChatML."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from audex_jax.engine.jobs import Prompt
from audex_jax.families.audex import template
from audex_jax.families.audex.listener import HeardRows
from audex_jax.families.base import AudioEmbeddings, Turn
from audex_jax.text.tokenizer import Plain, PromptTokenizer


def with_reasoning(turns: Sequence[Turn]) -> list[Turn]:
    """Without this instruction the hybrid model takes a bare text for one to be spoken."""
    *earlier, last = turns
    asked = "\n".join(map(str, last.parts))
    system = [Turn("system", (template.HELPFUL,))] * (turns[0].role != "system")
    return [*system, *earlier, Turn(last.role, (f"{template.FORMATTING}\n\n{asked}",))]


def prompt(tokenizer: PromptTokenizer, turns: Sequence[Turn], reasons: bool = False) -> Prompt:
    opening = f"{template.THINK}\n" if reasons else template.THINK + template.THINK_END
    parts = [part for turn in turns for part in _parts(turn)]
    parts.append(f"<|im_start|>{template.ASSISTANT}{opening}")
    listed: list[int] = []
    for is_heard, run in groupby(parts, key=lambda part: isinstance(part, np.ndarray)):
        own: list = list(run)
        listed += [-1] * sum(map(len, own)) if is_heard else tokenizer.encode(*own)
    tokens = np.array(listed, np.int32)
    if not (heard := [part for part in parts if isinstance(part, np.ndarray)]):
        return Prompt(tokens[None], tokens)
    vectors = np.zeros((len(tokens), heard[0].shape[1]), heard[0].dtype)
    vectors[tokens < 0] = np.concatenate(heard)
    ids = np.where(tokens < 0, tokenizer.id(template.HEARD), tokens)
    return Prompt(HeardRows(tokens[None], vectors[None]), ids)


def _parts(turn: Turn) -> Iterator[str | Plain | AudioEmbeddings]:
    yield f"<|im_start|>{turn.role}\n"
    if turn.role == "assistant":
        yield template.THINK + template.THINK_END
    for index, part in enumerate(turn.parts):
        yield "\n" * (index > 0)
        if isinstance(part, str):
            yield Plain(part)
        else:
            yield from (template.HEARD_START, part, template.HEARD_END)
    yield "<|im_end|>\n"
