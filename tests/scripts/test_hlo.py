"""What the counter charges for loops, fused attention and fusions, on programs written by hand."""

import pytest

from scripts.gpu import hlo

LOOP = """
%body (state: f32[8]) -> f32[8] {{
  %state = f32[8] parameter(0)
  ROOT %work = f32[8] copy(%state)
}}
ENTRY %main (x: f32[8]) -> f32[8] {{
  %x = f32[8] parameter(0)
  ROOT %loop = f32[8] while(%x), body=%body, metadata={{op_name="jit(f)/{scope}/while"}}{config}
}}
"""
FOUR_TRIPS = ', backend_config={"known_trip_count":{"n":"4"}}'
ATTENTION = """
ENTRY %main (x: bf16[1,1024,8,128]) -> f32[8] {{
  %x = bf16[1,1024,8,128] parameter(0)
  ROOT %call = ({outputs}u8[99]) custom-call(%x, %x, %x), custom_call_target="__cudnn$fmha{name}"
}}
"""
UPDATE = """
%update (all: f32[16,8], one: f32[1,8], index: s32[]) -> f32[16,8] {
  %all = f32[16,8] parameter(0)
  %one = f32[1,8] parameter(1)
  %index = s32[] parameter(2)
  ROOT %new = f32[16,8] dynamic-update-slice(%all, %one, %index, %index)
}
ENTRY %main (a: f32[16,8], b: f32[1,8], c: s32[]) -> f32[16,8] {
  %a = f32[16,8] parameter(0)
  %b = f32[1,8] parameter(1)
  %c = s32[] parameter(2)
  %start = ((f32[16,8], f32[1,8], s32[]), f32[16,8]) fusion-start(%a, %b, %c), calls=%update
  ROOT %done = f32[16,8] fusion-done(%start)
}
"""


@pytest.mark.parametrize(
    ("scope", "config", "turns"),
    [
        ("moe/overflow_of_96_tiles", "", 48),
        ("transpose(jvp(overflow_of_96_tiles))", "", 48),
        ("moe/local_pairs", FOUR_TRIPS, 1),
        ("local_pairs/while/body/inner", FOUR_TRIPS, 4),
        ("mamba", FOUR_TRIPS, 4),
        ("decode", "", 1),
    ],
)
def test_a_loop_is_charged_for_the_turns_that_run(scope, config, turns):
    launches = hlo.launches(LOOP.format(scope=scope, config=config))
    assert [launch.times for launch in launches if launch.op.name == "work"] == [turns]


@pytest.mark.parametrize(("share", "turns"), [(0, 0), (1, 96)])
def test_the_host_is_asked_before_each_turn_of_overflow_and_after_the_last(share, turns):
    text = LOOP.format(scope="overflow_of_96_tiles", config="")
    check, work = hlo.launches(text, overflow_share=share)
    assert (check.times, work.times) == (turns + 1, turns)
    assert check.seconds > hlo.HOST_SECONDS


def test_attentions_gradient_is_charged_for_five_products_and_three_outputs():
    output = "bf16[1,8,1024,128], "
    (forward,) = hlo.launches(ATTENTION.format(name="Softmax", outputs=output))
    (backward,) = hlo.launches(ATTENTION.format(name="SoftmaxBackward", outputs=3 * output))
    assert backward.arithmetic_seconds == pytest.approx(2.5 * forward.arithmetic_seconds)
    assert backward.written == 3 * forward.written == 3 * 8 * 1024 * 128 * 2


def test_an_asynchronous_update_moves_only_its_part():
    (launch,) = hlo.launches(UPDATE)
    assert (launch.read, launch.written) == (8 * 4 + 4, 8 * 4)
