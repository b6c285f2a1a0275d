"""The model families. A new one is a file in this folder and a line in `FAMILIES`."""

from pdserve.common.lazy_registry import LazyRegistry
from pdserve.engine.models.families.base import Family

# The keys are values of `model_type` in config.json.
FAMILIES = LazyRegistry[Family](
    what="model family",
    entry_point_group="pdserve.families",
    built_in={
        "llama": f"{__name__}.llama:LLAMA",
        "mistral": f"{__name__}.mistral:MISTRAL",
        "gemma3_text": f"{__name__}.gemma3:GEMMA3_TEXT",
        "gemma3": f"{__name__}.gemma3:GEMMA3",
        "gpt_oss": f"{__name__}.gpt_oss:GPT_OSS",
        "qwen2": f"{__name__}.qwen:QWEN2",
        "qwen3": f"{__name__}.qwen:QWEN3",
        "qwen3_moe": f"{__name__}.qwen:QWEN3_MOE",
        "qwen3_next": f"{__name__}.qwen_hybrid:QWEN3_NEXT",
        "qwen3_5": f"{__name__}.qwen_hybrid:QWEN3_5",
        "qwen3_5_text": f"{__name__}.qwen_hybrid:QWEN3_5_TEXT",
        "qwen3_5_moe": f"{__name__}.qwen_hybrid:QWEN3_5_MOE",
        "qwen3_5_moe_text": f"{__name__}.qwen_hybrid:QWEN3_5_MOE_TEXT",
        "qwen2_5_vl": f"{__name__}.qwen_vl:QWEN2_5_VL",
        "qwen3_vl": f"{__name__}.qwen_vl:QWEN3_VL",
        "qwen3_vl_moe": f"{__name__}.qwen_vl:QWEN3_VL_MOE",
        "idefics3": f"{__name__}.idefics3:IDEFICS3",
        "ernie4_5": f"{__name__}.ernie:ERNIE",
        "ernie4_5_moe": f"{__name__}.ernie:ERNIE_MOE",
        "ernie4_5_vl_moe": f"{__name__}.ernie_vl:ERNIE_VL",
        "ernie4_5_moe_vl": f"{__name__}.ernie_vl:BAIDU_ERNIE_VL",
        "paddleocr_vl": f"{__name__}.paddleocr_vl:PADDLEOCR_VL",
        "glm4_moe": f"{__name__}.glm:GLM_MOE",
        "glm4_moe_lite": f"{__name__}.glm:GLM_MOE_LITE",
        "deepseek_v2": f"{__name__}.deepseek:DEEPSEEK_V2",
        "deepseek_v3": f"{__name__}.deepseek:DEEPSEEK_V3",
        "kimi_k2": f"{__name__}.deepseek:KIMI_K2",
    },
)


def all_families() -> list[Family]:
    return [FAMILIES.load(name) for name in FAMILIES.names()]
