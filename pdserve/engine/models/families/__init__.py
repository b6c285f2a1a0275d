"""The model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from pdserve.engine.models.families import ernie, glm, llama, qwen
from pdserve.engine.models.families.base import Family

FAMILIES: tuple[Family, ...] = (
    llama.LLAMA,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    ernie.ERNIE,
    ernie.ERNIE_MOE,
    glm.GLM_MOE,
)
