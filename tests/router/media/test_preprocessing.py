"""Each family's sizes, pixels, tokens and positions, and the options that change them."""

import json

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import FONT_FILE
from pdserve.router.media.medium import MediaError
from tests.reference.preprocessing import CASES, MODELS, RECORDED, Case, Clip, Still, digest, kind_of, prompt_of
from tests.support.media_files import as_array, image_file, load_processor, video_file, write_media_model


def process(folder, case, *, defaults=None, detail="auto"):
    processor, tokenizer = load_processor(folder, defaults)
    files = []
    for medium in case.media:
        data = image_file(medium.array()) if kind_of(medium) == "image" else video_file(medium.array(), medium.fps)
        files.append((kind_of(medium), data))
    return processor.process(tokenizer.encode(prompt_of(case)).ids, files, options=case.options, detail=detail)


def positions_of(num_tokens, spans):
    positions = np.tile(np.arange(num_tokens), (3, 1))
    for span in spans:
        rows, columns = np.divmod(np.arange(span.num_tokens), span.columns)
        positions[:, span.start : span.end] = [np.full_like(rows, span.time), span.origin + rows, span.origin + columns]
        positions[:, span.end :] = span.next_position + np.arange(num_tokens - span.end)
    return positions


@pytest.mark.parametrize("name", CASES)
def test_preprocessing_equals_that_of_transformers(tmp_path, name):
    case = CASES[name]
    expected = json.loads(RECORDED.read_text())[name]
    tokens, items = process(write_media_model(tmp_path, **MODELS[case.model]), case)
    assert sorted(map(list, {(pixels.height, pixels.width) for _, pixels in items})) == expected["sizes"]
    assert len(tokens) == expected["num_tokens"]
    assert digest(tokens) == expected["tokens"]
    spans = [span for span, _ in items]
    assert digest(positions_of(len(tokens), [] if case.model == "idefics3" else spans)) == expected["positions"]
    assert digest(*[as_array(pixels) for _, pixels in items if pixels.frames == 1]) == expected["images"]
    frames = [frame for _, pixels in items if pixels.frames > 1 for frame in as_array(pixels)]
    assert digest(*frames) == expected["frames"]


def test_a_model_without_an_encoder_or_a_preprocessor_config_has_no_processor(tmp_path):
    assert load_processor(write_media_model(tmp_path, "qwen3"))[0] is None
    assert load_processor(write_media_model(tmp_path, "qwen3_5", config={"vision_config": None}))[0] is None
    (write_media_model(tmp_path, "qwen3_5") / "preprocessor_config.json").unlink()
    assert load_processor(tmp_path)[0] is None


@pytest.mark.parametrize(
    ("model_type", "configs", "message"),
    [
        ("qwen3_vl", {"image": {"max_pixels": "many"}}, "max_pixels"),
        (
            "qwen3_vl",
            {"image": {"patch_size": 14}, "config": {"vision_config": {"patch_size": 16}}},
            "patch_size is 14",
        ),
        ("qwen3_vl", {"config": {"image_token_id": -1}}, "image_token_id"),
        ("qwen3_vl", {"processor": {"image_processor": "default"}}, "image_processor must be an object"),
        ("idefics3", {"image": {"do_resize": False}}, "do_resize"),
        ("idefics3", {"processor": {"image_seq_len": 50}}, "image_seq_len is 50"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, model_type, configs, message):
    with pytest.raises(UserError, match=f"preprocessor config.*{message}"):
        load_processor(write_media_model(tmp_path, model_type, **configs))


def test_baidus_own_configs_give_what_the_converted_ones_give(tmp_path):
    case = Case("ernie4_5_vl_moe", [Still(200, 300)])
    expected = process(write_media_model(tmp_path, case.model, image={"size": {"longest_edge": 9000}}), case)
    token = json.loads((tmp_path / "config.json").read_text())["image_token_id"]
    config = {"image_token_id": None, "video_token_id": None, "im_patch_id": token}
    for image in ({"size": {"max_pixels": 9000}}, {"size": {"height": 224, "width": 224}, "max_pixels": 9000}):
        write_media_model(tmp_path, "ernie4_5_moe_vl", config=config, image=image)
        assert process(tmp_path, case) == expected
    assert load_processor(tmp_path)[0].placeholders == {"image": token, "video": token}


def test_ernie_needs_its_font_only_to_draw_on_frames(tmp_path):
    (write_media_model(tmp_path, **MODELS["ernie4_5_vl_moe"]) / FONT_FILE).unlink()
    case = Case("ernie4_5_vl_moe", [Clip(56, 56, 2, 2)])
    with pytest.raises(MediaError, match=FONT_FILE):
        process(tmp_path, case)
    _, [(_, pixels)] = process(tmp_path, case._replace(options={"draw_on_frames": False}))
    assert (as_array(pixels) == case.media[0].array()).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("qwen3_vl", {"crop": True, "image_mean": 0}, "no option crop, image_mean; it takes .*max_pixels"),
        ("qwen3_vl", {"do_image_splitting": False}, "no option do_image_splitting"),
        ("qwen3_vl", {"images_kwargs": {"fps": 1}}, "no option fps"),
        ("qwen3_vl", {"videos_kwargs": 3}, "videos_kwargs must be an object"),
        ("qwen3_vl", {"max_pixels": 0}, "max_pixels"),
        ("qwen3_vl", {"max_pixels": 10**400}, "max_pixels"),
        ("qwen3_vl", {"size": {"height": 3}}, "height"),
        ("qwen3_vl", {"fps": -1}, "fps"),
        ("qwen3_vl", {"fps": "nan"}, "fps"),
        ("qwen3_vl", {"num_frames": 10**6}, "num_frames"),
        ("qwen3_vl", {"fps": 1, "num_frames": 4}, "exclude each other"),
        ("paddleocr_vl", {"fps": 1}, "no option fps"),
        ("idefics3", {"max_pixels": 9}, "no option max_pixels"),
        ("idefics3", {"size": {"shortest_edge": 9}}, "longest_edge"),
    ],
)
def test_wrong_options_are_refused_by_name(tmp_path, model, options, message):
    processor, _ = load_processor(write_media_model(tmp_path, **MODELS[model]))
    with pytest.raises(MediaError, match=message):
        processor.check_options(options)
    with pytest.raises(UserError, match=f"--mm-processor-kwargs: .*{message}"):
        load_processor(tmp_path, options)


def test_a_requests_options_win_over_the_routers_and_a_section_applies_to_one_kind(tmp_path):
    write_media_model(tmp_path, **MODELS["qwen3_vl"])

    def widths(options):
        case = Case("qwen3_vl", [Still(128, 128), Clip(128, 128, 8, 4)], options)
        _, items = process(tmp_path, case, defaults={"max_pixels": 64 * 64, "num_frames": 2})
        return [pixels.width for _, pixels in items]

    assert widths({}) == [64, 64]
    assert widths({"max_pixels": 96 * 96, "fps": 2}) == [96, 96, 96]
    assert widths({"videos_kwargs": {"max_pixels": 96 * 96}}) == [64, 96]
    assert widths({"do_resize": False}) == [128, 128]
    with pytest.raises(MediaError, match="over the limit of 16384"):
        widths({"min_pixels": 10**9, "max_pixels": 10**9})


def test_low_detail_bounds_the_pixels_or_leaves_out_the_tiles(tmp_path):
    case = Case("qwen2_5_vl defaults", [Still(560, 840)])
    write_media_model(tmp_path, **MODELS[case.model])
    sizes = {}
    for detail in ("low", "auto", "high"):
        _, [(_, pixels)] = process(tmp_path, case, detail=detail)
        sizes[detail] = (pixels.height, pixels.width)
    assert sizes == {"low": (392, 616), "auto": (560, 840), "high": (560, 840)}
    with pytest.raises(MediaError, match="detail must be one of"):
        process(tmp_path, case, detail="sharp")
    write_media_model(tmp_path, **MODELS["idefics3"])
    assert len(process(tmp_path, Case("idefics3", case.media), detail="low")[1]) == 1


def test_an_items_hash_is_fixed_and_covers_the_file_the_recipe_and_the_tile(tmp_path):
    processor, _ = load_processor(write_media_model(tmp_path, **MODELS["idefics3"]))
    black_gif = bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b")
    white_gif = black_gif.replace(bytes.fromhex("000000ffffff"), bytes.fromhex("ffffff000000"))

    def hashes(data, **options):
        _, items = processor.process([processor.placeholders["image"]], [("image", data)], options=options)
        return [span.hash.hex() for span, _ in items]

    # Routers of different releases must agree, or a node would encode an image again.
    assert hashes(black_gif)[0][:16] == "19b780ff3c69d5da"
    assert hashes(black_gif) == hashes(black_gif, do_image_splitting=True)
    assert len({*hashes(black_gif), *hashes(white_gif), *hashes(black_gif, resample=2)}) == 3 * 17


def test_placeholders_and_media_must_pair_up(tmp_path):
    processor, _ = load_processor(write_media_model(tmp_path, **MODELS["qwen3_vl"]))
    image = [("image", image_file(Still(64, 64).array()))]
    with pytest.raises(MediaError, match="2 placeholders for 1"):
        processor.process([processor.placeholders["image"]] * 2, image)
    with pytest.raises(MediaError, match="not in the order"):
        processor.process([processor.placeholders["video"]], image)
