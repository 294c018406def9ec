import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from audex_jax.text.splitting import has_words, split_text, spoken_size


def test_short_text_is_left_as_it_is():
    assert split_text("  Two.\nLines. ", 50) == ["  Two.\nLines. "]


def test_sentences_are_packed_whole():
    text = 'One is here. "Is two?" Three! Four is a little longer.\n\nA heading\n\nFive ends it.'
    assert split_text(text, 30) == [
        'One is here. "Is two?" Three!',
        "Four is a little longer.",
        "A heading\n\nFive ends it.",
    ]


@pytest.mark.parametrize("size", range(16, 130, 7))
def test_numbers_abbreviations_and_tags_are_never_cut(size):
    text = (
        "Ask Dr. Lee. Up 3.5% to $1,204.50 on 1/2/2024 near St. Louis. <|prosody:long_pause|>Done."
    )
    pieces = split_text(text, size)
    for whole in ("Dr. Lee", "3.5%", "1,204.50", "1/2/2024", "St. Louis", "<|prosody:long_pause|>"):
        assert any(whole in piece for piece in pieces)


def test_text_without_spaces_or_stops_is_still_bounded():
    assert split_text("今天下雨。明天晴天。后天多云。", 36) == [
        "今天下雨。明天晴天。",
        "后天多云。",
    ]
    for text in ("山" * 500, "a" * 500, " ".join(f"word{n}" for n in range(1200))):
        assert max(map(spoken_size, split_text(text, 100))) <= 100


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("de", "Der Verein hat lange gesprochen.", "Es ist am 14. August im alten Hof."),
        ("es", "Llegamos tarde a la estación.", "Allí la Sra. García nos esperaba."),
        ("ur", "یہ ایک بہت ہی لمبا جملہ ہے۔", "اور یہ اس کے بعد کا دوسرا جملہ ہے۔"),
        ("en", '"We have all looked at it.', 'It is too late to go home," he said.'),
        ("en", "Here is what to do today.\n", "3. Water the plants in the garden."),
    ],
)
def test_a_cut_falls_between_sentences(language, first, second):
    for hint in (language, None) if not f"{first}{second}".isascii() else (language,):
        assert split_text(f"{first} {second}", 52, language=hint) == [first.strip(), second]


@pytest.mark.parametrize(
    "sentence", ["今天早上我们大家一起去河边散步了!", "今朝はみんなで川のそばを散歩しました．"]
)
def test_other_scripts_full_stops(sentence):
    assert split_text(sentence * 6, 160) == [sentence * 2] * 3


@pytest.mark.parametrize("size", range(20, 170, 13))
def test_no_grapheme_is_cut(size):
    for text in ("วันนี้พวกเราไปเดินเล่นที่ริมแม่น้ำ" * 12, "a👨‍👩‍👧e\u0301" * 40, "क्षत्रिय" * 40):
        pieces = split_text(text, size)
        assert [
            grapheme for piece in pieces for grapheme in regex.findall(r"\X", piece)
        ] == regex.findall(r"\X", text)
        assert len(pieces) > 1 and not any(piece[-1] in "เแโใไ" for piece in pieces)
    assert not any(piece.endswith("散") for piece in split_text("我们一起去河边散步了" * 20, size))


@given(st.text('ab Z1.,!?\n"。山😀<|>', max_size=300).filter(has_words), st.integers(16, 80))
def test_nothing_is_lost_and_every_piece_can_be_spoken(text, size):
    pieces = split_text(text, size)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(map(has_words, pieces))
