"""The encoders of the tiny multimodal checkpoints, and the files with which a router serves images to them."""

import json

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from tests.reference.tensors import VOCAB

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS_TOKENS = [*_TILE_TOKENS, "<end_of_utterance>", "<global-img>", "<fake_token_around_image>", "<image>"]
QWEN_TOKEN_IDS = {
    "vision_start_token_id": VOCAB - 4,
    "vision_end_token_id": VOCAB - 3,
    "image_token_id": VOCAB - 2,
    "video_token_id": VOCAB - 1,
}
IDEFICS_TOKEN_IDS = {"image_token_id": VOCAB - 1}

# A token is 8 x 8 pixels. Heads of 24 are no power of two, as those of the published encoders are not.
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 48,
    "num_heads": 2,
    "intermediate_size": 60,
    "out_hidden_size": 128,
    "patch_size": 4,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
QWEN3_VISION = {**QWEN_VISION, "num_position_embeddings": 25, "deepstack_visual_indexes": []}

VISION_DISTRIBUTIONS = {
    "norm1.weight": (1, 0.2),
    "norm2.weight": (1, 0.2),
    "ln_q.weight": (1, 0.2),
    "merger.norm.weight": (1, 0.2),
    "patch_embed.proj.weight": (0, 0.1),
    "patch_embedding.weight": (0, 0.2),
    "pos_embed.weight": (0, 0.5),
    "position_embedding.weight": (0, 0.5),
}

_TEMPLATE = (
    "{% for message in messages %}t1 "
    "{% if message.content is string %}{{ message.content }} {% else %}{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}IMAGE{% elif part.type in ('video', 'video_url') %}VIDEO"
    "{% else %}{{ part.text }}{% endif %} {% endfor %}{% endif %}{% endfor %}t3"
)
_SCALING = {"image_mean": [0.45, 0.5, 0.4], "image_std": [0.3, 0.25, 0.35]}


def with_biases(modules):
    """Takes the shapes of the modules' weights, and returns those of their weights and biases."""
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def qwen3_vision_shapes(vision):
    hidden = vision["hidden_size"]
    width = vision["intermediate_size"]
    merged = 4 * hidden
    modules = {"patch_embed.proj": (hidden, 3, 2, vision["patch_size"], vision["patch_size"])}
    for index in range(vision["depth"]):
        block = {
            "norm1": (hidden,),
            "norm2": (hidden,),
            "attn.qkv": (3 * hidden, hidden),
            "attn.proj": (hidden, hidden),
        }
        block |= {"mlp.linear_fc1": (width, hidden), "mlp.linear_fc2": (hidden, width)}
        modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    taps = [f"deepstack_merger_list.{number}" for number in range(len(vision["deepstack_visual_indexes"]))]
    for merger in ("merger", *taps):
        modules[f"{merger}.norm"] = (hidden if merger == "merger" else merged,)
        modules[f"{merger}.linear_fc1"] = (merged, merged)
        modules[f"{merger}.linear_fc2"] = (vision["out_hidden_size"], merged)
    shapes = with_biases(modules) | {"pos_embed.weight": (vision["num_position_embeddings"], hidden)}
    return {f"model.visual.{name}": shape for name, shape in shapes.items()}


def write_qwen_media_files(folder, config):
    """An image becomes 4 to 64 tokens."""
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    write_media_tokenizer(folder, _QWEN_TOKENS, image=image, video=image.replace("image", "video"))
    is_qwen3 = config["model_type"] != "qwen2_5_vl"
    shared = {
        **_SCALING,
        "patch_size": QWEN_VISION["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "processor_class": "Qwen3VLProcessor" if is_qwen3 else "Qwen2_5_VLProcessor",
    }
    if is_qwen3:
        images = {"size": {"shortest_edge": 256, "longest_edge": 4096}}
        videos = {"size": {"shortest_edge": 256, "longest_edge": 8192}, "video_processor_type": "Qwen3VLVideoProcessor"}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(shared | videos))
    else:
        images = {"min_pixels": 256, "max_pixels": 4096}
    images["image_processor_type"] = "Qwen2VLImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | images))


def write_idefics_media_files(folder, config):
    """An image becomes up to 2 x 2 tiles and an overview, each of 9 tokens."""
    write_media_tokenizer(folder, _IDEFICS_TOKENS, image="<image>", video="")
    tile_size = config["vision_config"]["image_size"]
    images = {
        **_SCALING,
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "do_image_splitting": True,
        "resample": 1,
        "max_image_size": {"longest_edge": tile_size},
        "size": {"longest_edge": 2 * tile_size},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": 9}
    (folder / "processor_config.json").write_text(json.dumps(processor))


def write_media_tokenizer(folder, special_tokens, *, image, video, **config):
    """Token n is the word `tn`, but the last ones are `special_tokens`. The template writes `image` for an image."""
    words = [f"t{token}" for token in range(VOCAB - len(special_tokens))] + special_tokens
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(word, special=True) for word in special_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    config |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
