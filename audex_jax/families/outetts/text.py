"""The authors' text normalisation. Its quirks are kept, since the model was trained on them."""

import re
import unicodedata

MARK = "[,.?!:;]"  # punctuation that has a space after it and none before
PLAIN_FORMS = {'"': "“”„‟«»", "'": "‘’‛‹›´`", "-": "–—―−‐"}
TO_PLAIN = str.maketrans({fancy: plain for plain, forms in PLAIN_FORMS.items() for fancy in forms})
# Patterns and their replacements, which are applied in order.
REWRITES = (
    (r"\.\.+", "..."),
    ("--+", "-"),
    ("[\x00-\x1f\x7f-\x9f\xad\u200b-\u200d\ufeff]", ""),
    (r"\s+", " "),
    (f" (?={MARK})", ""),
    (rf"(?<={MARK})(?!{MARK}| |\Z)", " "),
    # An apostrophe after a word closes up: to the next word, to a mark, to a contraction's letter.
    (r"(\w) ' ?(\w)", r"\1'\2"),
    (rf"(\w) ' ?({MARK}| |\Z)", r"\1'\2"),
    (r"(?i)(\w) ?' ?([tsdmren])\b", r"\1'\2"),
    (r"\?+", "?"),
    ("!+", "!"),
    ('"', ""),
)
KANA_OR_HAN = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")


def normalise(text: str) -> str:
    """The text with plain punctuation and spacing, as the model was trained on it."""
    import ftfy  # slow to import

    text = unicodedata.normalize("NFKC", ftfy.fix_text(text)).translate(TO_PLAIN)
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def join_after(speaker_text: str) -> str:
    """What goes between a speaker's transcript and the new text."""
    if not speaker_text:
        return ""
    if KANA_OR_HAN.search(speaker_text):
        return "" if speaker_text[-1] in "。？！?!" else "。"
    return " " if speaker_text[-1] in ".?!" else ". "
