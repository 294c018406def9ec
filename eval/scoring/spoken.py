"""A normaliser that forgives what cannot be heard."""

import re
import unicodedata
import warnings
from functools import cache
from typing import Any

import regex

from audex_jax.text.error_rates import normalise, simplified

TAGS = re.compile(r"<\|[^|<>]*\|>")
# Apostrophes, the vowel points of Arabic and Hebrew, and the stress marks of Cyrillic.
UNHEARD = regex.compile(
    r"['’‘ʼ`´\u0640\u064b-\u0652\u0670]|(?=\p{Mn})[\u0591-\u05c7]|(?<=\p{Cyrillic})\u0301"
)
MONTHS = "january february march april may june july august september october november december"
MONTH, DAY = f"({MONTHS.replace(' ', '|')})", r"(\d\d?)(?:st|nd|rd|th)?\b"
PERCENT = {
    "de": "prozent",
    "es": "por ciento",
    "fr": "pour cent",
    "it": "per ?cento",
    "nl": "procent",
    "pt": "por cento",
}


def as_spoken(text: str, language: str) -> str:
    """Words become digits, and not the reverse, since one number has several readings."""
    text = unicodedata.normalize("NFKC", TAGS.sub(" ", text).replace("´", "'"))
    text = UNHEARD.sub("", text).replace("ё", "е").replace("Ё", "Е")
    if language == "en":
        text = _english(text.lower())
    elif language in ("zh", "yue"):
        text = _chinese(simplified(text))
    elif language in PERCENT:
        from text_to_num import alpha2digit

        text = alpha2digit(re.sub(rf"(?i)\s*\b{PERCENT[language]}\b", " %", text), language, 0)
        text = re.sub(r"(?<=\d)[. ](?=\d{3}\b)", "", text)
    # These marks are said, and would be dropped with the punctuation.
    text = re.sub(r"(?<=\d)[.,](?=\d)", "p", text)
    said = {"%": " percent ", "$": " dollar ", "€": " euro ", "£": " pound ", "¢": " cent "}
    return normalise(text.translate(str.maketrans(said)), language)


def _english(text: str) -> str:
    whisper, months = _whisper_english(), MONTHS.split()

    def date(month: str, day: str, year: str) -> str:
        month, day = (day, month) if int(month) > 12 else (month, day)
        return f"{months[(int(month) - 1) % 12]} {int(day)} ; {year}"

    text = re.sub(r"\b(\d{4})-(\d\d)-(\d\d)\b", lambda m: date(m[2], m[3], m[1]), text)
    text = re.sub(r"\b(\d\d?)/(\d\d?)/(\d{4})\b", lambda m: date(*m.groups()), text)
    for name in months:
        text = re.sub(rf"\b{name[:3]}t?\.? (?=\d)", f"{name} ", text)
    for pattern, title in whisper.replacers.items():
        text = re.sub(pattern, title, text) if title.endswith(" ") else text
    text = re.sub(r"(?<=\d),(?=\d{3})|:00\b|\b(?<=[ap])\.(?=m\b)", "", text.replace("&", " and "))
    text = re.sub(r"[^\w.%$¢€£]|\.(?!\d)", " ", re.sub(r"(?<![\w%])-(?=\d)", "minus ", text))
    text = re.sub(r"\bone\b", "1", whisper.standardize_spellings(whisper.standardize_numbers(text)))
    text = re.sub(rf"\b(?:the )?{DAY} (?:of )?{MONTH}\b", r"\2 \1", text)
    text = re.sub(rf"\b{MONTH} (?:the )?{DAY}", r"\1 \2", text)
    # The library joins "three thirty" into 330, so "3 30" must be joined too.
    return re.sub(r"(?<=\d) (?=\d)", "", re.sub(r"(?<![\w])-(?=\d)", "minus ", text))


def _chinese(text: str) -> str:
    import cn2an

    text = re.sub(
        r"(\d{4})[-/](\d\d?)[-/](\d\d?)", r"\1年\2月\3日", re.sub(r"(?<=\d),(?=\d{3})", "", text)
    )
    text = re.sub(r"(\d):(\d\d)分?", r"\1点\2分", re.sub(r"(?<=\d):00", "点", text))
    with warnings.catch_warnings(action="ignore"):  # of each numeral that is not a number
        text = cn2an.transform(cn2an.transform(text.replace("幺", "一"), "an2cn"), "cn2an")
    return re.sub(r"(?<=\d)号", "日", text).replace("%", "百分")


@cache
def _whisper_english() -> Any:
    from whisper_normalizer import english

    return english.EnglishTextNormalizer()
