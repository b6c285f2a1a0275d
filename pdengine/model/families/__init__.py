"""The model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from pdengine.model.families import ernie, glm, llama, qwen
from pdengine.model.families.base import Family

FAMILIES: tuple[Family, ...] = (
    llama.LLAMA,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    ernie.ERNIE,
    ernie.ERNIE_MOE,
    glm.GLM_MOE,
)
