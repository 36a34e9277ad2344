import pytest

from ooc_boost.gradients.quantization import GradientStats, QuantizationScale

INT16_SCALE = QuantizationScale(g_exponent=3, h_exponent=0)


@pytest.mark.parametrize(
    ("stats", "is_valid", "expected"),
    [
        pytest.param(GradientStats(5, 0.5, 0), True, INT16_SCALE, id="in range"),
        pytest.param(GradientStats(0, 0, 0), True, INT16_SCALE, id="all zero"),
        pytest.param(GradientStats(7, 0.5, 0), True, QuantizationScale(4, 0), id="no headroom"),
        pytest.param(GradientStats(8, 0.5, 0), False, QuantizationScale(4, 0), id="overflow"),
        pytest.param(GradientStats(5, 0.05, 0.5), False, QuantizationScale(3, -3), id="unused bits"),
        pytest.param(GradientStats(5, 0.5, 0.003), True, QuantizationScale(3, 0, True), id="some underflow"),
        pytest.param(GradientStats(5, 0.5, 0.004), False, QuantizationScale(3, 0, True), id="underflow"),
    ],
)
def test_a_scale_is_validated_and_updated_from_the_stats(stats, is_valid, expected):
    assert INT16_SCALE.is_valid_for(stats) == is_valid
    assert INT16_SCALE.compute_next_scale(stats) == expected


def test_an_int64_scale_accepts_underflow_and_reverts_without_it():
    scale = QuantizationScale(3, 0, use_int64=True)
    assert scale.is_valid_for(GradientStats(5, 0.5, 1))
    assert scale.compute_next_scale(GradientStats(5, 0.5, 0)) == INT16_SCALE
