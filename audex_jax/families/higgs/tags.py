"""The control tags that may be written in a text, such as `<|emotion:relief|>`."""

import difflib
import re
from collections.abc import Iterator

from audex_jax.common.errors import InputError
from audex_jax.text.tokenizer import Plain

NAMES_BY_KIND = {
    "emotion": "elation amusement enthusiasm determination pride contentment affection relief "
    "contemplation confusion surprise awe longing arousal anger fear disgust bitterness sadness "
    "shame helplessness",
    "style": "singing shouting whispering",
    "sfx": "cough laughter crying screaming burping humming sigh sniff sneeze",
    "prosody": "speed_very_slow speed_slow speed_fast speed_very_fast pitch_low pitch_high pause "
    "long_pause expressive_high expressive_low",
}
# From each tag to its name.
TAGS = {
    f"<|{kind}:{name}|>": name for kind, names in NAMES_BY_KIND.items() for name in names.split()
}
BRACKETED = re.compile(r"(<\|[^|<>]{1,60}\|>)")
OPENING_TAGS = re.compile(rf"(?:\s*{BRACKETED.pattern})+")
# Tags that colour all that follows. A later one replaces an earlier one of the same group.
LASTING = re.compile(r"<\|(emotion|style|prosody:speed|prosody:pitch|prosody:expressive)[:_]\w+\|>")


def with_tags(text: str) -> Iterator[str | Plain]:
    """Yield the documented tags as control tokens, and everything else as text."""
    for part in BRACKETED.split(text):
        if part in TAGS:
            yield part
        elif _is_mistyped_tag(part):
            raise InputError(f"unknown tag {part}; did you mean {_nearest_tag(part)}?")
        else:
            yield Plain(part)


def _is_mistyped_tag(part: str) -> bool:
    """Whether `part` has a tag's brackets, and either a colon or a tag's name without its kind."""
    if not BRACKETED.fullmatch(part):
        return False
    return ":" in part or part[2:-2].lower() in TAGS.values()


def _nearest_tag(typed: str) -> str:
    """The most similar tag, preferring those whose name after the colon is close."""
    name = typed[2:-2].lower().rpartition(":")[2].strip()
    close_names = difflib.get_close_matches(name, TAGS.values(), n=1)
    candidates = [tag for tag in TAGS if TAGS[tag] in close_names] or list(TAGS)
    return difflib.get_close_matches(typed.lower(), candidates, n=1, cutoff=0)[0]


def carried_over(pieces: list[str]) -> list[str]:
    """The pieces of a long text, each opening with the lasting tags that are still in force."""
    tags_by_group: dict[str, str] = {}
    carried = []
    for piece in pieces:
        opening = OPENING_TAGS.match(piece)
        restated_groups = LASTING.findall(opening[0]) if opening else []
        inherited = [tag for group, tag in tags_by_group.items() if group not in restated_groups]
        carried.append("".join(inherited) + piece)
        for match in LASTING.finditer(piece):
            tags_by_group[match[1]] = match[0]
    return carried
