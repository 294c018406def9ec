"""Language codes, and the scripts that need rules of their own."""

import re
from typing import Any

from audex_jax.common.errors import InputError

DENSE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # a sign for each syllable
# Written without spaces: kana, Han, Thai, Lao, Tibetan, Burmese and Khmer.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
PHRASE_MODELS = {r"\p{Hiragana}": "japanese", r"\p{Thai}": "thai", r"\p{Han}": "simplified_chinese"}
# Text that is not plain English, and whose language is not given, is cut only where these agree.
COMMON_LANGUAGES = ["en", "de", "es", "fr", "it", "pt", "ru"]


def language_code(language: Any) -> str:
    """The language of a tag such as `pt-BR`."""
    if not (
        match := isinstance(language, str) and re.fullmatch(r"([A-Za-z]{2,3})([-_]\w+)*", language)
    ):
        raise InputError(f"language should be a code such as en or de, not {language!r:.40}")
    return match[1].lower()
