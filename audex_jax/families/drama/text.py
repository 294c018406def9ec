"""Speaker tags and cues in Drama's texts."""

import re
from collections.abc import Iterator

from audex_jax.common.errors import InputError
from audex_jax.text.splitting import split_text, with_speakers
from audex_jax.text.tokenizer import Plain

SPEAKER = re.compile(r"<\|speaker:(?:1[0-5]|[0-9])\|>")
CONTROLS = re.compile(rf"({SPEAKER.pattern}|<\|phoneme_(?:start|end)\|>)")
# Spans that a split must leave whole.
CUES = re.compile(
    r"\[[^\[\]]{1,200}\]|<(\w+)>.{0,300}?</\1>|<\|phoneme_start\|>.{0,300}?<\|phoneme_end\|>"
)
LEADING_TAG = re.compile(rf"([^\S\x1c-\x1f]*)({SPEAKER.pattern})")  # Unicode's white space
FIRST_SPEAKER = "<|speaker:0|>"
MAX_SPEAKERS_PER_PIECE = 3


def tagged(text: str, *, is_transcript: bool = False) -> Iterator[str | Plain]:
    """The text as the model reads it: after a speaker's tag, with only its tags as tokens."""
    leading = LEADING_TAG.match(text)
    if not leading:
        text = f"{FIRST_SPEAKER} {text}"
    elif is_transcript:  # its tag must come first
        space, tag = leading.groups()
        text = tag + space + text[leading.end() :]
    for index, part in enumerate(CONTROLS.split(text)):
        is_control = index % 2 == 1  # `split` puts the matches between the other parts
        if is_control:
            yield part
            continue
        if "<|speaker" in part:
            bad_tag = part[part.index("<|speaker") :]
            raise InputError(f"bad tag {bad_tag:.16}: speakers are <|speaker:0|> to <|speaker:15|>")
        yield Plain(part)


def split(text: str, size: int, language: str | None = None) -> list[str]:
    """Split a long text into pieces of about `size` characters, each with few speakers."""
    # A line break can end the model's turn early.
    pieces = [re.sub(r"\s*\n\s*", " ", piece) for piece in split_text(text, size, CUES, language)]
    parts: list[str] = []
    for piece in with_speakers(pieces, SPEAKER):
        parts.extend(_limit_speakers(piece))
    return parts


def _limit_speakers(piece: str) -> Iterator[str]:
    """Cut `piece` before each tag that would bring in one speaker too many."""
    start = 0
    speakers = set() if LEADING_TAG.match(piece) else {FIRST_SPEAKER}
    for tag in SPEAKER.finditer(piece):
        speakers.add(tag[0])
        if len(speakers) > MAX_SPEAKERS_PER_PIECE:
            yield piece[start : tag.start()].rstrip()
            start = tag.start()
            speakers = {tag[0]}
    yield piece[start:]
