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
INAUDIBLE = regex.compile(
    r"['’‘ʼ`´\u0640\u064b-\u0652\u0670]|(?=\p{Mn})[\u0591-\u05c7]|(?<=\p{Cyrillic})\u0301"
)
MONTH = "(january|february|march|april|may|june|july|august|september|october|november|december)"
MONTHS = MONTH.strip("()").split("|")
DAY = r"(\d\d?)(?:st|nd|rd|th)?\b"
THOUSANDS_COMMA = r"(?<=\d),(?=\d{3})"
# The other languages whose numbers are read, each with its word for `%`.
PERCENT = {
    "de": "prozent",
    "es": "por ciento",
    "fr": "pour cent",
    "it": "per ?cento",
    "nl": "procent",
    "pt": "por cento",
}
SYMBOL_WORDS = str.maketrans(
    {"%": " percent ", "$": " dollar ", "€": " euro ", "£": " pound ", "¢": " cent "}
)


def normalise_spoken(text: str, language: str) -> str:
    """Normalise a text so that two spellings of the same speech become equal.

    Words become digits, and not the reverse, since one number has several readings.
    """
    text = TAGS.sub(" ", text).replace("´", "'")
    text = unicodedata.normalize("NFKC", text)
    text = INAUDIBLE.sub("", text)
    text = text.replace("ё", "е").replace("Ё", "Е")
    if language == "en":
        text = _normalise_english(text.lower())
    elif language in ("zh", "yue"):
        text = _normalise_chinese(simplified(text))
    elif language in PERCENT:
        text = _normalise_numbers(text, language)
    # A decimal point and the symbols are said, and would be dropped with the punctuation.
    text = re.sub(r"(?<=\d)[.,](?=\d)", "p", text)
    text = text.translate(SYMBOL_WORDS)
    return normalise(text, language)


def _normalise_numbers(text: str, language: str) -> str:
    from text_to_num import alpha2digit

    text = re.sub(rf"(?i)\s*\b{PERCENT[language]}\b", " %", text)
    text = alpha2digit(text, language, 0)
    return re.sub(r"(?<=\d)[. ](?=\d{3}\b)", "", text)  # the separators of thousands


def _normalise_english(text: str) -> str:
    whisper = _whisper_english()
    text = _spell_out_months(text)
    for pattern, replacement in whisper.replacers.items():
        if replacement.endswith(" "):  # a title such as "doctor", and not a contraction
            text = re.sub(pattern, replacement, text)

    text = text.replace("&", " and ")
    # Drop the commas of thousands, the minutes of a full hour, and the first dot of "p.m.".
    text = re.sub(rf"{THOUSANDS_COMMA}|:00\b|\b(?<=[ap])\.(?=m\b)", "", text)
    text = re.sub(r"(?<![\w%])-(?=\d)", "minus ", text)
    text = re.sub(r"[^\w.%$¢€£]|\.(?!\d)", " ", text)  # the punctuation outside of numbers

    text = whisper.standardize_numbers(text)
    text = whisper.standardize_spellings(text)
    text = re.sub(r"\bone\b", "1", text)

    # Both "the 3rd of march" and "march the 3rd" become "march 3".
    text = re.sub(rf"\b(?:the )?{DAY} (?:of )?{MONTH}\b", r"\2 \1", text)
    text = re.sub(rf"\b{MONTH} (?:the )?{DAY}", r"\1 \2", text)
    text = re.sub(r"(?<![\w])-(?=\d)", "minus ", text)
    # The library joins "three thirty" into 330, so "3 30" must be joined too.
    return re.sub(r"(?<=\d) (?=\d)", "", text)


def _spell_out_months(text: str) -> str:
    """Write the month's full name in dates such as 2024-03-05, 3/5/2024 and Mar. 5."""

    def spell_out(date: re.Match[str]) -> str:
        month = int(date["month"])
        day = int(date["day"])
        if month > 12:
            month, day = day, month
        return f"{MONTHS[(month - 1) % 12]} {day} ; {date['year']}"

    text = re.sub(r"\b(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)\b", spell_out, text)
    text = re.sub(r"\b(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d{4})\b", spell_out, text)
    for name in MONTHS:
        text = re.sub(rf"\b{name[:3]}t?\.? (?=\d)", f"{name} ", text)
    return text


def _normalise_chinese(text: str) -> str:
    import cn2an

    text = re.sub(THOUSANDS_COMMA, "", text)
    text = re.sub(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", r"\1年\2月\3日", text)
    text = re.sub(r"(?<=\d):00", "点", text)
    text = re.sub(r"(\d):(\d\d)分?", r"\1点\2分", text)
    text = text.replace("幺", "一")
    with warnings.catch_warnings(action="ignore"):  # of each numeral that is not a number
        text = cn2an.transform(text, "an2cn")
        text = cn2an.transform(text, "cn2an")
    text = re.sub(r"(?<=\d)号", "日", text)
    return text.replace("%", "百分")


@cache
def _whisper_english() -> Any:
    from whisper_normalizer import english

    return english.EnglishTextNormalizer()
