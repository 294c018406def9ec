"""The control tags that may be written in a text, such as `<|emotion:relief|>`."""

import difflib
import re
from collections.abc import Iterator

from audex_jax.common.errors import InputError
from audex_jax.text.tokenizer import Plain

NAMES = {
    "emotion": "elation amusement enthusiasm determination pride contentment affection relief "
    "contemplation confusion surprise awe longing arousal anger fear disgust bitterness sadness "
    "shame helplessness",
    "style": "singing shouting whispering",
    "sfx": "cough laughter crying screaming burping humming sigh sniff sneeze",
    "prosody": "speed_very_slow speed_slow speed_fast speed_very_fast pitch_low pitch_high pause "
    "long_pause expressive_high expressive_low",
}
TAGS = {f"<|{kind}:{name}|>": name for kind, names in NAMES.items() for name in names.split()}
BRACKETED = re.compile(r"(<\|[^|<>]{1,60}\|>)")
# Tags that colour all that follows. A later one replaces an earlier one of the same group.
LASTING = re.compile(r"<\|(emotion|style|prosody:speed|prosody:pitch|prosody:expressive)[:_]\w+\|>")


def with_tags(text: str) -> Iterator[str | Plain]:
    """The documented tags as control tokens, and everything else as text."""
    for part in BRACKETED.split(text):
        if part in TAGS:
            yield part
            continue
        if BRACKETED.fullmatch(part) and (":" in part or part[2:-2].lower() in TAGS.values()):
            raise InputError(f"unknown tag {part}; did you mean {_nearest(part)}?")
        yield Plain(part)


def _nearest(typed: str) -> str:
    name = typed[2:-2].lower().rpartition(":")[2].strip()
    by_name = difflib.get_close_matches(name, TAGS.values(), n=1)
    tags = [tag for tag in TAGS if TAGS[tag] in by_name] or list(TAGS)
    return difflib.get_close_matches(typed.lower(), tags, n=1, cutoff=0)[0]


def carried_over(pieces: list[str]) -> list[str]:
    """The pieces of a long text, each opening with the lasting tags that are still in force."""
    in_force: dict[str, str] = {}
    carried = []
    for piece in pieces:
        opening = piece[: len(piece) - len(re.sub(rf"\A(?:\s*{BRACKETED.pattern})*", "", piece))]
        restated = set(LASTING.findall(opening))
        inherited = (tag for group, tag in in_force.items() if group not in restated)
        carried.append("".join(inherited) + piece)
        in_force |= {match[1]: match[0] for match in LASTING.finditer(piece)}
    return carried
