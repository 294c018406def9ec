"""Language codes, and the scripts that need special rules."""

import re
from typing import Any

import regex

from audex_jax.common.errors import InputError

DENSE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # a sign for each syllable
# Written without spaces: kana, Han, Thai, Lao, Tibetan, Burmese and Khmer.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
# The BudouX model that finds the phrases of each script.
PHRASE_MODELS = {r"\p{Hiragana}": "japanese", r"\p{Thai}": "thai", r"\p{Han}": "simplified_chinese"}
# Text that is not plain English, and whose language is not given, is cut only where these agree.
COMMON_LANGUAGES = ["en", "de", "es", "fr", "it", "pt", "ru"]
LANGUAGE_TAG = re.compile(r"([A-Za-z]{2,3})([-_]\w+)*")


def language_code(language: Any) -> str:
    """The language of a tag such as `pt-BR`."""
    match = LANGUAGE_TAG.fullmatch(language) if isinstance(language, str) else None
    if match is None:
        raise InputError(f"language should be a code such as en or de, not {language!r:.40}")
    return match[1].lower()


def language_by_script(text: str) -> str:
    """The language whose rules best suit a text of no stated language: `zh`, `en` or `und`."""
    if regex.search(r"\p{Han}", text) and not regex.search(r"[\p{Hiragana}\p{Katakana}]", text):
        return "zh"
    has_other_letters = regex.search(r"(?!\p{Latin}|\p{Common})\p{Letter}", text)
    return "und" if has_other_letters else "en"
