"""Which options of `speak` act only while another is switched on."""

from audex_jax.families.base import Guidance
from audex_jax.options.schema import OPTIONS, Options
from sampling.declarations import Group


def missing_condition(option: str, settings: Options, guidance: Guidance | None) -> str | None:
    """What `option` would need in order to act under these settings, in words."""
    declaration = OPTIONS.get(option)
    if declaration is None:  # a hook's extra arg
        return None
    if declaration.group is Group.GUIDANCE and option != "cfg_scale" and guidance:
        switch = "cfg_scale"
        off_value = guidance.unguided
    elif declaration.switched_off_by:
        switch, off_value = declaration.switched_off_by
    else:
        return None
    if settings.get(switch) != off_value:
        return None
    return f"a {switch} other than {off_value}"
