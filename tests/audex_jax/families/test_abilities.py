"""Which family has which ability, and the error for one that it lacks."""

import pytest

from audex_jax import InputError
from audex_jax.families import abilities

FAMILIES_WITH = {
    abilities.SupportsScoring: {"audex", "outetts", "higgs", "ming", "drama"},
    abilities.SupportsCloning: {"outetts", "higgs", "ming", "drama"},
    abilities.SupportsSounds: {"audex", "ming"},
    abilities.SupportsMusic: {"ming"},
    abilities.SupportsRewriting: {"ming"},
    abilities.SupportsTranscription: {"audex"},
    abilities.SupportsChat: {"audex"},
}


@pytest.mark.slow
def test_a_family_has_its_abilities_and_no_others(family):
    tts, _, _ = family
    for ability, names in FAMILIES_WITH.items():
        if tts.family in names:
            assert abilities.require(tts._family, ability) is tts._family
        else:
            with pytest.raises(InputError, match="does not have a"):
                abilities.require(tts._family, ability)
    assert tts.supports("ref_audio") == isinstance(tts._family, abilities.SupportsCloning)
