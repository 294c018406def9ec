import pytest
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


@given(st.text('ab Z1.,!?\n"。山😀<|>', max_size=300).filter(has_words), st.integers(16, 80))
def test_nothing_is_lost_and_every_piece_can_be_spoken(text, size):
    pieces = split_text(text, size)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(map(has_words, pieces))
