"""The same speech, written in two ways, is no error."""

import pytest

from audex_jax.text.protocols import PROTOCOLS


def rates(protocol, language, reference, heard):
    metrics = PROTOCOLS[protocol].metrics(reference, heard, language)
    return metrics["cer"], metrics["wer"]


@pytest.mark.parametrize(
    ("language", "reference", "heard"),
    [
        ("tr", "İyi akşamlar, IRMAK", "iyi akşamlar ırmak"),
        ("de", "GROSSE STRASSE", "große Straße"),
        ("th", "วันนี้อากาศดีมาก", "วันนี้ อากาศ ดี มาก"),
        ("km", "សួស្តីអ្នក", "សួស្តី អ្នក"),
    ],
)
def test_default_minds_neither_case_nor_optional_spaces(language, reference, heard):
    assert rates("default", language, reference, heard) == (0, 0)
    assert min(rates("default", language, reference, heard[2:])) > 0


@pytest.mark.parametrize(
    ("language", "reference", "alike", "other"),
    [
        ("zh", "价格涨了百分之三十。", "价格涨了30%。", "价格涨了30。"),
        (
            "zh",
            "2024年3月5日，共1,204人",
            "二零二四年三月五号共一千二百零四人",
            "2024年3月6日共1204人",
        ),
        ("en", "I don’t think it’s late.", "I don't think it's late.", "I do think it's late."),
        (
            "en",
            "Up 30% on March 3rd.",
            "Up thirty percent on the third of March.",
            "Up 13% on March 3.",
        ),
        ("en", "On 2024-03-05", "on March fifth, twenty twenty-four", "on May 3rd, 2024"),
        (
            "en",
            "Dr. Lee paid $3.50.",
            "Doctor Lee paid three dollars and fifty cents",
            "Dr. Lee paid $350",
        ),
        ("de", "Es sind 21 Hunde.", "Es sind einundzwanzig Hunde", "Es sind zwölf Hunde"),
        ("ar", "كَتَبَ الوَلَدُ", "كتب الولد", "كتب الوالد"),
        ("he", "שָׁלוֹם", "שלום", "חלום"),
    ],
)
def test_spoken_forgives_only_what_cannot_be_heard(language, reference, alike, other):
    assert rates("spoken", language, reference, alike) == (0, 0)
    assert min(rates("spoken", language, reference, other)) > 0
