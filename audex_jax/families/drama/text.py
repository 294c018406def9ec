"""Speaker tags and cues in Drama's texts."""

import re
from collections.abc import Iterator

from audex_jax.common.errors import InputError
from audex_jax.text.splitting import split_text, with_speakers
from audex_jax.text.tokenizer import Plain

SPEAKER = re.compile(r"<\|speaker:(?:1[0-5]|[0-9])\|>")
CONTROLS = re.compile(rf"({SPEAKER.pattern}|<\|phoneme_(?:start|end)\|>)")
CUES = re.compile(
    r"\[[^\[\]]{1,200}\]|<(\w+)>.{0,300}?</\1>|<\|phoneme_start\|>.{0,300}?<\|phoneme_end\|>"
)
LEADING_TAG = re.compile(rf"([^\S\x1c-\x1f]*)({SPEAKER.pattern})")  # Unicode's white space
SPEAKERS_A_PIECE = 3


def tagged(text: str, *, is_transcript: bool = False) -> Iterator[str | Plain]:
    """The text as the model reads it: after a speaker's tag, with only its tags as tokens."""
    if not (leading := LEADING_TAG.match(text)):
        text = f"<|speaker:0|> {text}"
    elif is_transcript:
        text = leading[2] + leading[1] + text[leading.end() :]
    for index, part in enumerate(CONTROLS.split(text)):
        if index % 2 == 0 and "<|speaker" in part:
            raise InputError(
                f"bad tag {part[part.index('<|speaker') :]:.16}: "
                "speakers are <|speaker:0|> to <|speaker:15|>"
            )
        yield part if index % 2 else Plain(part)


def split(text: str, size: int, language: str | None = None) -> list[str]:
    # A line break can end the model's turn early.
    pieces = [re.sub(r"\s*\n\s*", " ", piece) for piece in split_text(text, size, CUES, language)]
    return [part for piece in with_speakers(pieces, SPEAKER) for part in _few_speakers(piece)]


def _few_speakers(piece: str) -> Iterator[str]:
    start, heard = 0, set() if LEADING_TAG.match(piece) else {"<|speaker:0|>"}
    for tag in SPEAKER.finditer(piece):
        if len(heard := heard | {tag[0]}) > SPEAKERS_A_PIECE:
            yield piece[start : tag.start()].rstrip()
            start, heard = tag.start(), {tag[0]}
    yield piece[start:]
