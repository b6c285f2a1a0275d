"""The request that every protocol is translated into. It has the fields of OpenAI's completions and chat, and vLLM's.

Each field is declared here with its type, range and default. A null field counts as absent.
"""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from pdserve.common import sampling
from pdserve.router.api import limits
from pdserve.router.text.defaults import Probability, RepetitionPenalty, Temperature, TopK
from pdserve.router.text.grammars.json_schema import Json

TokenId = Annotated[int, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TokenBudget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 means no limit.
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_STRING_CHARS)]
Penalty = Annotated[float, Meta(ge=-sampling.MAX_PENALTY, le=sampling.MAX_PENALTY)]
BiasedToken = Annotated[str, Meta(pattern="^[0-9]{1,10}$")]
Bias = Annotated[float, Meta(ge=-sampling.MAX_BIAS, le=sampling.MAX_BIAS)]
BadWord = Annotated[str, Meta(max_length=limits.MAX_BAD_WORD_CHARS)]
NumLogprobs = Annotated[int, Meta(ge=0, le=sampling.MAX_TOP_LOGPROBS)]
GuidedChoices = Annotated[list[str], Meta(min_length=1)]
Detail = Literal["auto", "low", "high", "original"]

DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # llama.cpp's clients put the schema here.
    # A structural tag has either `format`, or `structures` and `triggers`.
    format: Json | None = None
    structures: list[Json] | None = None
    triggers: list[str] | None = None


class StructuredOutputs(Struct, frozen=True):
    """One of `json`, `json_object`, `regex`, `choice`, `grammar` and `structural_tag`."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: GuidedChoices | None = None
    grammar: str | None = None
    structural_tag: Json | str | None = None
    whitespace_pattern: str | None = None


class GenerationFields(Struct, kw_only=True):
    # A protocol sets this if its token limit may be more than the context has room for.
    token_limit_is_cap: ClassVar[bool] = False

    model: str = ""
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    truncate_prompt_tokens: TokenBudget | None = None
    truncation_side: Literal["left", "right"] = "left"  # The side that is cut off.
    # The next five take their defaults from the model's generation_config.json.
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[BiasedToken, Bias], Meta(max_length=sampling.MAX_BIASED_TOKENS)] | None = None
    bad_words: Annotated[tuple[BadWord, ...], Meta(max_length=limits.MAX_BAD_WORDS)] = ()
    bad_words_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=limits.MAX_BAD_WORDS)] = ()
    allowed_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=sampling.MAX_ALLOWED_TOKENS)] = ()
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=limits.MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_CHARS)] = ""
    # Among the requests of one API key, the lowest priority value is served first.
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_json_object: bool = False
    guided_regex: str | None = None
    guided_choice: GuidedChoices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Json | str | None = None
    # SGLang's and llama.cpp's names for structured output.
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    @property
    def token_limit(self) -> tuple[str, int | None]:
        """The name of the field that limits the answer's tokens, and its value."""
        if self.max_completion_tokens is not None:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop


class CompletionRequest(GenerationFields, kw_only=True):
    prompt: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    add_special_tokens: bool = True
    logprobs: NumLogprobs | bool = False

    @property
    def num_logprobs(self) -> int | None:
        """How many top logprobs come with each token's own logprob. None means that no logprobs are wanted."""
        return None if self.logprobs is False else int(self.logprobs)

    @property
    def num_prompt_logprobs(self) -> int | None:
        """Like `num_logprobs`, for the prompt. With `echo`, the field `logprobs` applies to the prompt too."""
        counts = (self.prompt_logprobs, self.num_logprobs if self.echo else None)
        return max((count for count in counts if count is not None), default=None)


class ThinkingChunk(Struct):
    text: str = ""


class MediaOptions(Struct, kw_only=True, omit_defaults=True):
    """How one image or video is sized. Clients put these beside its URL, or in the part itself."""

    detail: Detail | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None


class MediaUrl(MediaOptions):
    url: str | None = None


class ContentPart(MediaOptions):
    type: str = ""  # Only a part with `image_url` or `video_url` may leave it out.
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[ThinkingChunk] | None = None  # Mistral's clients send a list.
    reasoning: str | None = None  # LangChain's name for `thinking`.
    image_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None
    # The next three are the spellings of FastDeploy, Qwen and transformers.
    image: str | MediaUrl | None = None
    video: str | MediaUrl | None = None
    url: str | None = None
    # These fields are declared only so that they can be refused.
    file_id: str | None = None
    audio_url: Json | str | None = None
    input_audio: Json | str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | Json | list[Any] | int | float | bool | None = None  # A model may have written any value.


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for `reasoning_content`.
    thoughts: str | None = None  # ERNIE's name for `reasoning_content`.
    refusal: str | None = None  # What an assistant said in place of content.
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # OpenAI's older form of a single tool call.


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARS)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
ToolChoice = Literal["auto", "none", "required"] | Tool
Tools = Annotated[tuple[Tool, ...], Meta(max_length=limits.MAX_TOOLS)]


class ChatRequest(GenerationFields, kw_only=True):
    messages: Annotated[list[Message], Meta(max_length=limits.MAX_MESSAGES)] = []
    prompt_token_ids: list[TokenId] = []  # If there are any, they are the prompt, and no template is rendered.
    tools: Tools = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_max_tokens: TokenCount | None = None
    thinking_token_budget: TokenBudget = -1  # vLLM's name for `reasoning_max_tokens`.
    response_max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None  # It counts what follows the reasoning.
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    add_special_tokens: bool = False  # A chat template writes its own BOS token.
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def num_prompt_logprobs(self) -> int | None:
        return self.prompt_logprobs


TextRequest = CompletionRequest | ChatRequest
