"""The requests of OpenAI's API."""

import json
from typing import Annotated, Literal, TypeVar, cast

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from nibble.llm.answer import TextOptions
from nibble.llm.fields import UNSUPPORTED, UNSUPPORTED_IN_MESSAGES
from nibble.llm.replies import Json, Reply, failure, usage
from nibble.llm.settings import Sampling, asking_for
from nibble.llm.template import PICTURE

__all__ = ["ChatRequest", "CompletionRequest", "Json", "Reply", "Request", "failure", "usage"]

Item = TypeVar("Item")
# An error for each of a long list's items would hold up every other request.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
CountOrOff = Annotated[int, Field(ge=-1, lt=2**31)]
Penalty = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(max_length=256)]
# Checking a message takes the time in which no other request is served.
MOST_MESSAGES = 16384
MOST_CHOICES, MOST_TOOLS, MOST_BIASES, MOST_INPUTS = 1024, 256, 4096, 2048


def _few_biases(given: object) -> object:
    if isinstance(given, dict) and len(given) > MOST_BIASES:
        raise ValueError(f"at most {MOST_BIASES} tokens can have a bias")
    return {} if given == [] else given


Biases = Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Texts = str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]


def each_text(given: Texts) -> list[str | list[int]]:
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    return cast("list[str | list[int]]", [given] if is_one else given)


class Fields(BaseModel):
    """A JSON object in which null means "not set"."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def refuse(self, unsupported: dict[str, list[object]]) -> None:
        if names := asking_for(self.model_extra or {}, unsupported):
            raise ValueError("; ".join(f"{name} is not supported" for name in names))


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchema(Fields):
    schema_: Json = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    """llama.cpp's place for it."""

    @model_validator(mode="after")
    def need_schema(self) -> "ResponseFormat":
        if (
            self.type == "json_schema"
            and self.schema_ is None
            and not (self.json_schema and self.json_schema.model_fields_set & {"schema_"})
        ):
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    @property
    def wanted(self) -> Json | None:
        """The schema that the answer must meet."""
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema and self.schema_ is None:
            return self.json_schema.schema_
        return self.schema_ or {"type": "object"}


class Request(Fields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: CountOrOff | None = None
    repetition_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=128)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Biases | None = None
    response_format: ResponseFormat | None = None
    # vLLM's.
    min_p: float | None = Field(None, ge=0, le=1)
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[Items[Count], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # llama.cpp's names for max_tokens and repetition_penalty.
    n_predict: CountOrOff | None = None
    repeat_penalty: Penalty | None = None

    @model_validator(mode="after")
    def refuse_unsupported(self) -> "Request":
        self.refuse(UNSUPPORTED)
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if most is not None and (self.min_tokens or 0) > most:
            raise ValueError(f"min_tokens is {self.min_tokens}, and the answer may have only {most}")
        return self

    @property
    def answer_schema(self) -> Json | None:
        return self.response_format.wanted if self.response_format else None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(
            self.ignore_eos, self.stop_token_ids, self.include_stop_str_in_output, not self.skip_special_tokens
        )

    def sampling(self, defaults: Sampling) -> Sampling:
        n_predict = None if self.n_predict is None else self.n_predict % 2**31
        return (
            defaults.but(max_new_tokens=n_predict, repetition_penalty=self.repeat_penalty)
            .but(max_new_tokens=self.max_tokens, repetition_penalty=self.repetition_penalty)
            .but(
                max_new_tokens=self.max_completion_tokens,
                temperature=self.temperature,
                top_k=None if self.top_k is None else max(self.top_k, 0),
                top_p=None if self.top_p is None else max(self.top_p, 1e-9),
                seed=self.seed,
                min_p=self.min_p,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias or None,
                min_new_tokens=self.min_tokens,
            )
        )


class CompletionRequest(Request):
    prompt: Texts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda given: None if given is False else given)] = None
    """Here it is a count, and 0 asks for the chosen token's alone."""

    @model_validator(mode="after")
    def limit_choices(self) -> "CompletionRequest":
        if (choices := len(each_text(self.prompt)) * self.n) > MOST_CHOICES:
            raise ValueError(f"the prompts and n make {choices} choices, and the limit is {MOST_CHOICES}")
        return self


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str = Field(exclude=True)
    """A dump leaves it out, so that it measures the rest of a request."""
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


def _with_parsed_arguments(call: Json) -> Json:
    """The API sends a call's arguments as JSON text, and templates expect an object."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    tool_calls: Items[Json] | None = None

    @model_validator(mode="after")
    def refuse_unsupported(self) -> "ChatMessage":
        if self.model_extra:
            self.refuse(UNSUPPORTED_IN_MESSAGES)
        return self

    def for_template(self) -> Json:
        """With the message's other fields, such as name and reasoning_content, for the templates that read them."""
        text = self.content or ""
        if isinstance(text, list):
            text = "".join(part.text if isinstance(part, TextPart) else PICTURE for part in text)
        calls = {"tool_calls": [_with_parsed_arguments(call) for call in self.tool_calls]} if self.tool_calls else {}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **calls, **(self.model_extra or {})}


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}


class Conversation(Fields):
    """What makes a chat's prompt."""

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: Annotated[Items[Tool], Field(max_length=MOST_TOOLS)] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None

    @property
    def image_urls(self) -> list[ImageUrl]:
        parts = (part for message in self.messages if isinstance(message.content, list) for part in message.content)
        return [part.image_url for part in parts if isinstance(part, ImagePart)]

    @property
    def template_features(self) -> Json:
        """The fields that only a template which reads them can honour."""
        return {name: value for name in ("reasoning_effort", "documents") if (value := getattr(self, name))}

    @property
    def template_variables(self) -> Json:
        flags = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return flags | self.template_features | self.chat_template_kwargs


class ChatRequest(Request, Conversation):
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @model_validator(mode="after")
    def refuse_unsupported_in_chat(self) -> "ChatRequest":
        self.refuse({"add_special_tokens": [False]})
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        names = [tool.function.name for tool in self.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tools are named {twice[0]}")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is required, but there are no tools")
        if isinstance(self.tool_choice, Tool) and self.tool_choice.function.name not in names:
            raise ValueError(f"tool_choice names {self.tool_choice.function.name}, which is not among the tools")
        return self


class TokenizeRequest(Conversation):
    """vLLM's, with a text or a conversation. `content` is llama.cpp's name for the text."""

    messages: Items[ChatMessage] = Field([], max_length=MOST_MESSAGES)
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def need_one(self) -> "TokenizeRequest":
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeRequest(Fields):
    tokens: Items[Count]


class EmbeddingRequest(Fields):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """vLLM's. A longer input is cut to this, or with -1 to the model's limit."""

    @model_validator(mode="after")
    def limit_inputs(self) -> "EmbeddingRequest":
        if (count := len(each_text(self.input))) > MOST_INPUTS:
            raise ValueError(f"there are {count} inputs, and the limit is {MOST_INPUTS}")
        return self
