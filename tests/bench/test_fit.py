"""Profiles: fitting, storing and reading them."""

import json

import msgspec
import pytest

from pdserve.bench.fit import fit_steps, shapes_to_time
from pdserve.common.errors import UserError
from pdserve.common.profile import format_profile, read_profile, shipped_profiles
from pdserve.engine.step import work_of_shape
from tests.support.cluster import pdctl

H100 = read_profile()
UNSEEN = [[(700, 1)] * 50, [(0, 777)], [(6000, 100)], [(2000, 1)] * 100 + [(900, 1500)]]


def test_a_fit_recovers_the_model_that_made_its_timings():
    works = [work_of_shape(shape) for shape in shapes_to_time(8192, 256, 40_960, 384_000)]
    fitted = msgspec.structs.replace(H100, **fit_steps([(work, H100.step_s(work)) for work in works]))
    for work in map(work_of_shape, UNSEEN):
        assert fitted.step_s(work) == pytest.approx(H100.step_s(work), rel=0.02)


def test_the_command_times_a_real_engine_and_writes_a_profile_that_loads(tmp_path, tiny_model):
    output, limits = tmp_path / "profile.json", ["--max-num-seqs=2", "--max-num-batched-tokens=100"]
    done = pdctl("fit", "--backend=sim", "--sim-profile=assumed-70b", f"--model={tiny_model}", *limits, "-o", output)
    assert done.returncode == 0, done.stderr
    profile = read_profile(str(output))
    assert (profile.max_step_tokens, profile.max_num_seqs, profile.steps_in_flight) == (100, 2, 2)
    assert "sim" in profile.description and profile.step_s(work_of_shape([(0, 1)])) > 0.007
    assert "cannot write" in pdctl("fit", "-o", tmp_path / "missing" / "profile.json").stderr


@pytest.mark.parametrize("name", shipped_profiles())
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_opens_as_any_editor_saves_it(tmp_path, name, encoding):
    path, profile = tmp_path / "p.json", read_profile(name)
    path.write_text(format_profile(profile).decode(), encoding, newline="\r\n")
    assert read_profile(str(path)) == profile


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2, "new": 1}, "format version 2"),
        ({"key_s": -1}, r"\$.key_s"),
        ({"keys_s": 1}, "unknown field `keys_s`"),
        ({"curve_tokens": [1, 2]}, "same number of points"),
        ({"curve_tokens": [1, 2], "curve_s": [2, 1]}, "never fall"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, change, cause):
    (path := tmp_path / "p.json").write_text(json.dumps(msgspec.to_builtins(H100) | change))
    with pytest.raises(UserError, match=cause):
        read_profile(str(path))


def test_a_missing_profile_names_the_built_in_ones():
    with pytest.raises(UserError, match="h100-qwen3-8b"):
        read_profile("h200")


def test_the_sim_backend_refuses_a_host_tier():
    assert "--swap-space is not supported" in pdctl("up", "--backend=sim", "--swap-space=1", "--port=0").stderr
