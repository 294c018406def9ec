"""A conversation's prompt, in ChatML."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from audex_jax.engine.jobs import Prompt
from audex_jax.families.audex import template
from audex_jax.families.audex.listener import MultimodalRows
from audex_jax.families.inputs import AudioEmbeddings, Turn
from audex_jax.text.tokenizer import Plain, PromptTokenizer

NOT_A_TOKEN = -1


def with_reasoning(turns: Sequence[Turn]) -> list[Turn]:
    """Return `turns` with the instruction to reason, and with a system message.

    Without that instruction the hybrid model takes a bare text for one to be spoken.
    """
    *earlier, last = turns
    if turns[0].role != "system":
        earlier.insert(0, Turn("system", (template.HELPFUL,)))
    question = "\n".join(map(str, last.parts))
    return [*earlier, Turn(last.role, (f"{template.FORMATTING}\n\n{question}",))]


def prompt(tokenizer: PromptTokenizer, turns: Sequence[Turn], reasons: bool = False) -> Prompt:
    """Return the prompt for the assistant's next turn. If it `reasons`, that is left open."""
    opening = f"{template.THINK}\n" if reasons else template.THINK + template.THINK_END
    parts = [part for turn in turns for part in _parts(turn)]
    parts.append(f"<|im_start|>{template.ASSISTANT}{opening}")
    token_ids: list[int] = []
    clips: list[AudioEmbeddings] = []
    for is_audio, group in groupby(parts, key=lambda part: isinstance(part, np.ndarray)):
        run: list[Any] = list(group)
        if is_audio:
            clips += run
            token_ids += [NOT_A_TOKEN] * sum(map(len, run))
        else:
            token_ids += tokenizer.encode(*run)
    tokens = np.array(token_ids, np.int32)
    if not clips:
        return Prompt(tokens[None], tokens)
    vectors = np.zeros((len(tokens), clips[0].shape[1]), clips[0].dtype)
    vectors[tokens == NOT_A_TOKEN] = np.concatenate(clips)
    ids = np.where(tokens == NOT_A_TOKEN, tokenizer.id(template.CLIP_PLACEHOLDER), tokens)
    return Prompt(MultimodalRows(tokens[None], vectors[None]), ids)


def _parts(turn: Turn) -> Iterator[str | Plain | AudioEmbeddings]:
    yield f"<|im_start|>{turn.role}\n"
    if turn.role == "assistant":
        yield template.THINK + template.THINK_END
    for index, part in enumerate(turn.parts):
        if index > 0:
            yield "\n"
        if isinstance(part, str):
            yield Plain(part)
        else:
            yield from (template.CLIP_START, part, template.CLIP_END)
    yield "<|im_end|>\n"
