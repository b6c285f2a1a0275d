"""The sampling settings that a model's generation_config.json can give, for requests that leave them out."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import MAX_REPETITION_PENALTY, MIN_REPETITION_PENALTY

# The fields of a request use these types too, so that both have the same ranges.
Temperature = Annotated[float, Meta(ge=0, le=100)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
RepetitionPenalty = Annotated[float, Meta(ge=MIN_REPETITION_PENALTY, le=MAX_REPETITION_PENALTY)]


class SamplingDefaults(Struct, frozen=True):
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


def read_defaults(files: ModelFiles) -> SamplingDefaults:
    config = files.read_json("generation_config.json", required=False)
    try:
        present = {key: value for key, value in config.items() if value is not None}
        return msgspec.convert(present, SamplingDefaults)
    except msgspec.ValidationError as error:
        path = files.folder / "generation_config.json"
        raise UserError(f"{path}: {error}; --generation-config none leaves the file's defaults unused") from None
