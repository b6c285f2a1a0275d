"""Profiles: fitting, storing and reading them."""

import json

import msgspec
import pytest

from pdserve.bench.fit import fit_steps, shapes_to_time
from pdserve.common.cache_shape import CacheShape
from pdserve.common.errors import UserError
from pdserve.common.profile import format_profile, read_profile, shipped_profiles
from pdserve.common.steptime import Work, WorkCounter
from pdserve.engine.step import work_of_shape
from pdserve.engine.timing import first_model
from tests.support.cluster import pdctl

H100 = read_profile()
STATES = CacheShape(state_blocks=99)
UNSEEN = [[(700, 1)] * 50, [(0, 777)], [(6000, 100)], [(2000, 1)] * 100 + [(900, 1500)]]


def test_a_fit_recovers_the_model_that_made_its_timings():
    works = [work_of_shape(shape) for shape in shapes_to_time(8192, 256, 40_960, 384_000)]
    fitted = msgspec.structs.replace(H100, **fit_steps([(work, H100.step_s(work)) for work in works]))
    for work in map(work_of_shape, UNSEEN):
        assert fitted.step_s(work) == pytest.approx(H100.step_s(work), rel=0.02)


def true_step_s(shape, *, full_layers=0, window_layers=0, state_s=0.0):
    """Counts a step token by token, with a window of 4,096."""
    time_s = H100.step_s(Work(sum(tokens for _, tokens in shape), 0, 0, 0))
    for start, tokens in shape:
        end = start + tokens
        keys = full_layers * end + window_layers * (end - max(0, start - 4095))
        pairs = sum(full_layers * seen + window_layers * min(seen, 4096) for seen in range(start + 1, end + 1))
        time_s += keys * 1.4e-9 + (pairs * 3e-11 if tokens > 1 else 0) + state_s
    return time_s


KINDS = {
    "states": (STATES, {"full_layers": 8, "state_s": 35e-6}),
    "windows": (CacheShape(window=4096, window_blocks=5), {"full_layers": 6, "window_layers": 30}),
    "only windows": (CacheShape(has_full=False, window=4096, window_blocks=1), {"window_layers": 32}),
}
LONG = [[(30_000, 1)] * 20, [(30_000, 500)], [(3000, 2000)], [(100, 1)] * 200 + [(20_000, 200)]]


@pytest.mark.parametrize(("shape", "costs"), [*KINDS.values(), (STATES, {"full_layers": 8, "state_s": 15e-6})])
def test_a_fit_holds_for_windows_and_states_far_beyond_the_contexts_that_it_timed(shape, costs):
    counter = WorkCounter.of(shape, 16)
    timed = shapes_to_time(8192, 256, 40_960, 1_500_000, counter)
    fields = fit_steps([(work_of_shape(each, counter), true_step_s(each, **costs)) for each in timed], counter)
    fitted = msgspec.structs.replace(H100, version=2, cache_shape=shape, **fields)
    for each in UNSEEN + LONG:
        assert fitted.step_s(work_of_shape(each, counter)) == pytest.approx(true_step_s(each, **costs), rel=0.01)


@pytest.mark.parametrize(("shape", "costs"), KINDS.values(), ids=KINDS)
def test_an_engine_s_first_model_sizes_chunks_for_windows_and_states(shape, costs):
    counter = WorkCounter.of(shape, 16)
    model = first_model(lambda each: true_step_s(each, **costs), 1024, 32, 3e-5, 40_960, counter=counter)
    for each in LONG:
        assert model.predict_s(work_of_shape(each, counter)) == pytest.approx(true_step_s(each, **costs), rel=0.15)
    for start in (0, 4000, 30_000):
        tokens = model.chunk_within(start, 0.02)
        assert model.chunk_s(start, tokens) <= 0.02 < model.chunk_s(start, tokens + 1)


def test_the_command_times_a_real_engine_and_writes_a_profile_that_loads(tmp_path, tiny_model):
    (simulated := tmp_path / "simulated.json").write_bytes(
        format_profile(msgspec.structs.replace(read_profile("assumed-70b"), version=2, cache_shape=STATES))
    )
    output, limits = tmp_path / "profile.json", ["--max-num-seqs=2", "--max-num-batched-tokens=100", "--block-size=48"]
    done = pdctl("fit", "--backend=sim", f"--sim-profile={simulated}", f"--model={tiny_model}", *limits, "-o", output)
    assert done.returncode == 0, done.stderr
    profile = read_profile(str(output))
    assert (profile.max_step_tokens, profile.max_num_seqs, profile.steps_in_flight) == (100, 2, 2)
    assert (profile.version, profile.block_size, profile.cache_shape) == (2, 48, CacheShape(state_blocks=33))
    assert "sim" in profile.description and profile.step_s(work_of_shape([(0, 1)], profile.counter)) > 0.007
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
        ({"version": 3, "new": 1}, "format version 3"),
        ({"cache_shape": {"state_blocks": 9}}, "need format version 2"),
        ({"version": 2, "cache_shape": {"window": 9}}, "both window and window_blocks"),
        ({"version": 2, "cache_shape": {"window": 9, "window_blocks": 1, "state_blocks": 1}}, "a window and a state"),
        ({"version": 2, "cache_shape": {"has_full": False}}, "full attention or a window"),
        ({"version": 2, "cache_shape": {"state_blocks": 10**6}}, "no room for a sequence"),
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
