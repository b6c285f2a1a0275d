"""Reads the spellings of RoPE that published configs have. The families' reference tests cover the tables."""

import pytest

from pdserve.common.errors import UserError
from pdserve.engine.layers.rope import LinearRope, Rope, read_rope, read_window_rope
from pdserve.engine.models.options import Options

_TWO_TABLES = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 4096}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_BY_LAYER_TYPE = {"full_attention": {**_LINEAR, "rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e4}}


@pytest.mark.parametrize(
    "keys",
    [{"rope_scaling": _LINEAR, "rope_theta": 5e5, "rope_local_base_freq": 2e4}, {"rope_parameters": _BY_LAYER_TYPE}],
)
def test_windowed_layers_have_their_own_unscaled_table_in_both_spellings(keys):
    raw = _TWO_TABLES | keys
    assert read_rope(raw, 4096) == LinearRope(rope_theta=5e5, factor=8)
    assert read_window_rope(Options(raw)) == Rope(rope_theta=2e4)


@pytest.mark.parametrize(
    "raw", [{"rope_theta": 1e4, "rope_parameters": _BY_LAYER_TYPE}, {**_TWO_TABLES, "rope_parameters": _LINEAR}]
)
def test_parameters_for_another_number_of_tables_are_refused(raw):
    with pytest.raises(UserError, match="rope_parameters"):
        read_rope(raw, 4096)


def test_the_keys_of_m_rope_change_nothing():
    parameters = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    raw = {"rope_parameters": {**parameters, "mrope_section": [11, 11, 10], "mrope_interleaved": True}}
    assert read_rope(raw, 4096) == Rope(**parameters)
