"""The tokenizer's normalizer: it rewrites numbers, symbols and initials as speakable words.

`tokenizers` can replace a match with a constant but cannot copy from it, so most rules insert a
word at a zero-width match. A letter that is to be called by its name gets a trailing `_`.
"""

from tokenizers import Regex, normalizers

GROUP = r",\d{3}"
CASED_RULES = (
    (r"[‘’ʼ`]", "'"),
    (r"(?<=\bMr|\bMrs|\bMs|\bDr)\.", ""),
    (r"\bSt\.(?= [A-Z])", "Saint"),
    (r"\bDr\b", "Doctor"),
    (r"\bvs\b\.?", "versus"),
    (r"\be\.g\.", "for example"),
    (r"\bi\.e\.", "that is"),
    (r"\bU(?=[SK]\b)", "U_ "),
    # Dotted initials, then capitals that have no vowel to pronounce.
    (r"(?<=\b[A-Za-z])\.(?=[A-Za-z]\.)|(?<=_ [A-Za-z])\.", "_ "),
    (r"(?<=_ [A-Za-z])\.|(?<=\b[B-HJ-Z])\.(?= [A-Z])", "_ "),
    (r"(?:\b(?=[B-DF-HJ-NP-TV-XZ]{2,6}\b)|\G(?<=[A-Z])(?=[B-DF-HJ-NP-TV-XZ]+\b))[A-Z]\K", "_ "),
)
NUMBER_RULES = (
    (r"\$\d+(?:,\d{3})*\K\.(?=\d\d(?!\d))", " dollars "),
    (r"\$(?=[\d,]+ dollars)", " "),
    (r"\$1\K(?![\d,.]?\d| [mb]illion)", "  dollar "),
    (r"\$(?=1  dollar)", " "),
    (r"\$\d+(?:[,.]\d+)*(?: [mb]illion)?\K", " dollars "),
    (r"£\d+(?:[,.]\d+)*(?: [mb]illion)?\K", " pounds "),
    (r"€\d+(?:[,.]\d+)*(?: [mb]illion)?\K", " euros "),
    (r"(?<=\d):00(?!\d)", " "),
    (r"(?<=\d):(?=\d\d)", " "),
    (r"(?<=\d)\.(?=\d)", " point~"),
    # Decimals, very long numbers and codes such as 007 are read digit by digit.
    (r"(?:~|(?<!\d)(?=\d{10})|(?<![\d,])(?=0\d\d)|\G(?<=\d))\d\K", " "),
    ("~", " "),  # or else the zeros after it would go, as those of `1,005` do
    # Four digits are read as a year, unless the middle two are zeros.
    (r"(?<!\d)[1-9]\K(?=00\d(?!\d))", ","),
    (r"(?<!\d)\d\d\K(?=\d\d(?!\d))", " "),
    (r"(?<=\d)(?=(?:\d{3})+(?!\d))", ","),
    (rf"(?<=\d),000(?=(?:{GROUP})+(?!\d))", ",~~~"),
    (r"(?<=\d),(?=[\d~]{3},[\d~]{3},\d{3}(?!\d))", " billion~"),
    (r"(?<=\d),(?=[\d~]{3},\d{3}(?!\d))", " million~"),
    (r"(?<=\d),(?=\d{3}(?!\d))", " thousand~"),
    (r"~,", "~"),
    (r"(?<!\d)[1-9]\K(?=\d\d(?!\d))", " hundred~"),
    (r"~0+", " "),
    (r"(?<=\d)(?=[a-z])(?!(?:st|nd|rd|th|s)\b)|(?<=[a-z])(?=\d)", " "),
)
PLAIN_RULES = (
    ("%", " percent "),
    ("&", " and "),
    (r"\+", " plus "),
    ("=", " equals "),
    ("@", " at "),
    ("°", " degrees "),
    (r"[?!…]", "."),
    (r"[;:—–]|--| - ", ","),
    (r"(?<![a-z])'|'(?![a-z])|(?<!\b[a-z])_|_(?! )|[^a-z0-9_.,']", " "),
    (r"(?<![a-z0-9'])[b-hj-z]\K(?![a-z'_])", "_"),
    (r"\A[ .,]+", ""),
    (r" *\.[ .,]*", " . "),
    (r" *,[ ,]*", " , "),
    (r", +\.", "."),
)


def build_normalizer() -> normalizers.Normalizer:
    def replacements(rules: tuple[tuple[str, str], ...]) -> list[normalizers.Normalizer]:
        return [normalizers.Replace(Regex(pattern), text) for pattern, text in rules]

    return normalizers.Sequence(
        [
            normalizers.NFD(),
            normalizers.StripAccents(),
            *replacements(CASED_RULES),
            normalizers.Lowercase(),
            *replacements(NUMBER_RULES + PLAIN_RULES),
        ]
    )
