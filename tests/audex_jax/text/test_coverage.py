"""Text that a tokenizer would drop is refused, and no other."""

import pytest
from helpers import REFERENCE
from sweeping import run
from tokenizers import Tokenizer, models, pre_tokenizers

import audex_jax
from audex_jax import InputError
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from eval.sets import select

MIXED = "Hello Привет как дела сегодня"


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (MIXED, "'П', 'р', 'и', .* and 3 more"),
        ("你好", "'你', '好'"),
        ("Große Straße", "'ß'"),
        ("Add ½ a cup.", "'½'"),
        ("It costs $5, or 5€, or ¥700.", "'€', '¥'"),
        ("It costs $5, in US $ of course.", r"'\$'"),
        ("So 2 × 3 ≠ 7, and 2 < 3.", "'×', '≠', '<'"),
        ("It is -5 outside.", "'-'"),
        ("We are #1.", "'#'"),
        ("It lost -$5, so x > 3 and p<.05.", "'-', '>', '<'"),
        ("Hello there. " * 40 + "Ω.", "'Ω'"),
    ],
)
def test_the_bundled_model_names_what_it_would_drop(nano, text, lost):
    with pytest.raises(InputError, match=f"audex-nano would drop {lost} from .* English alphabet"):
        nano.request(text)


@pytest.mark.parametrize(
    "text",
    [
        "“Café,” she said — it’s naïve… (really) • *so* «well-known» 😀 → <b>™</b>",
        "Itʼs £3.50 or €4, 5% + 2 = more, at 20° & on 12/25, pages 3-5, me@home.",
    ],
)
def test_marks_that_are_not_spoken_and_symbols_that_are_spelt_out_pass(nano, text):
    assert nano.request(text).text == text


@pytest.mark.parametrize("name", ["en-24", "en-hard"])
def test_the_bundled_model_can_read_the_english_sets(nano, name):
    texts = [sentence.text for sentence in select(name).sentences]
    assert [nano.request(text).text for text in texts] == texts


def test_every_text_that_reaches_the_tokenizer_is_checked(nano):
    for call in (
        lambda: nano.request("Hello.", negative_prompt=MIXED, cfg_scale=2),
        lambda: nano.examples(MIXED, [[1], [2]]),
        lambda: nano.chat_request(MIXED),
        lambda: nano.check_text(MIXED),
    ):
        with pytest.raises(InputError, match="would drop 'П'"):
            call()


def test_an_evaluation_names_the_sentence_before_it_speaks(nano, tmp_path, spoken):
    manifest = tmp_path / "set.txt"
    manifest.write_text(f"Hello there.\n{MIXED}\n", "utf-8")
    with pytest.raises(InputError, match="line 2: audex-nano would drop 'П'"):
        run(nano, tmp_path / "out", manifest, language="en")
    with pytest.raises(InputError, match="negative_prompt: audex-nano would drop 'П'"):
        run(nano, tmp_path / "out", negative_prompt=MIXED)
    assert spoken == []


def test_training_names_the_row_before_it_encodes_any(nano, tmp_path):
    rows = [("Hello.", [[1]] * 40), (MIXED, [[1]] * 90)]
    with pytest.raises(InputError, match=r"1 of 2 rows .*row 1: audex-nano would drop 'П'"):
        audex_jax.prepare(nano, rows, tmp_path / "corpus", progress=False)
    assert not (tmp_path / "corpus").exists()


@pytest.mark.parametrize("unknown", [None, "?"])
def test_a_letter_that_a_vocabulary_skips_or_calls_unknown_is_lost(unknown, tmp_path):
    tokenizer = Tokenizer(models.BPE({"?": 0, "▁": 1, "a": 2, "я": 3}, [], unk_token=unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompts = PromptTokenizer(tmp_path / "tokenizer.json")
    assert prompts.encode(Plain("a я")) == [1, 2, 1, 3]
    with pytest.raises(InputError, match=r"would drop 'b', '%' from .* no way to write"):
        prompts.encode(Plain("ab a%"))


@pytest.mark.parametrize("case", ["outetts/llama", "higgs/tiny", "ming/dense", "drama/small"])
def test_a_byte_level_tokenizer_is_refused_nothing(case):
    tokenizer = PromptTokenizer(REFERENCE / case / "files/model/tokenizer.json")
    text = f"{MIXED} 你好 ß Ġ ½ ≠ -5 $ 𝒜 😀"
    assert tokenizer.decode(tokenizer.encode(Plain(text))) == text
