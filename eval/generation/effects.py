"""Which options of `speak` act only while another is switched on."""

from audex_jax.families.base import Guidance
from audex_jax.options.schema import Options

NEED_GUIDANCE = (
    "cfg_start",
    "cfg_end",
    "cfg_time_start",
    "cfg_time_end",
    "cfg_rescale",
    "negative_prompt",
)
NEED_SAMPLING = ("top_k", "top_p", "min_p", "codebook_top_k", "compact_sorted_multinomial", "sigma")
# From an option to another one, and the value at which that one switches it off.
SWITCHED_OFF_BY = {
    **dict.fromkeys(NEED_SAMPLING, ("temperature", 0)),
    "temperature": ("sigma", 0),
    "repetition_window": ("repetition_penalty", 1),
    "repetition_penalty": ("repetition_window", 0),
    "repetition_aware_window": ("repetition_aware_sampling", False),
    "repetition_aware_threshold": ("repetition_aware_sampling", False),
    "allowed_token_min": ("allowed_token_max", -1),
    "allowed_token_max": ("allowed_token_min", -1),
    "allowed_special_token": ("allowed_token_min", -1),
    "select": ("best_of", 1),
}


def missing_condition(option: str, settings: Options, guidance: Guidance | None) -> str | None:
    """What `option` would need in order to act under these settings, in words."""
    if option in NEED_GUIDANCE and guidance:
        switch = "cfg_scale"
        off_value = guidance.unguided
    elif option in SWITCHED_OFF_BY:
        switch, off_value = SWITCHED_OFF_BY[option]
    else:
        return None
    if settings.get(switch) != off_value:
        return None
    return f"a {switch} other than {off_value}"
