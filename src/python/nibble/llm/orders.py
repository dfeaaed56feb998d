"""Works out what a request asks of the model: its prompts' tokens, the grammar, and how the answers are to be read."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from nibble import Error, PromptEmbeddings
from nibble.llm import history
from nibble.llm.answer import TextOptions
from nibble.llm.dialect import SIGNS, Dialect
from nibble.llm.logprobs import Echo
from nibble.llm.pictures import bytes_of_url
from nibble.llm.protocol import ChatRequest, CompletionRequest, Conversation, Tool, each_text
from nibble.llm.reader import Expected
from nibble.llm.rules import Grammar, Wanted, chat_grammar, json_grammar
from nibble.llm.schemas import arguments_schema
from nibble.llm.text import Vocabulary
from nibble.llm.vision import TEXT_ONLY, Picture, Vision

# Each choice has a copy of its prompt, and with `echo` of its log probabilities.
MOST_PROMPT_ENTRIES = 1 << 22


@dataclass(frozen=True)
class Order:
    prompts: list[list[int]]
    text_options: TextOptions
    logprobs: int | None = None
    echoes: list[Echo] | None = None
    grammar: Grammar | None = None
    expected: Expected | None = None
    bans: dict[int, float] = field(default_factory=dict)
    """To add to logit_bias."""
    embeddings: list[PromptEmbeddings] = field(default_factory=list)


def _check_size(prompts: list[list[int]], copies: int) -> None:
    if (tokens := sum(map(len, prompts))) * copies > MOST_PROMPT_ENTRIES and copies > 1:
        raise Error(
            f"n and the echoed logprobs need {copies} entries for each of {tokens} prompt tokens, "
            f"and the limit is {MOST_PROMPT_ENTRIES} in all"
        )


class Orders:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tool_format: str | None = None,
        splits_reasoning: bool = False,
        vision: Vision | str = TEXT_ONLY,
    ) -> None:
        """`vision` may be the reason why there is none."""
        self._vision = vision
        self._vocabulary, self._tool_format, self._splits = vocabulary, tool_format, splits_reasoning

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._vocabulary, self._tool_format)

    def completion(self, request: CompletionRequest) -> Order:
        vocabulary, given, schema = self._vocabulary, each_text(request.prompt), request.answer_schema
        grammar = None if schema is None else json_grammar(schema)
        prompts = [vocabulary.encode(one, request.add_special_tokens) if isinstance(one, str) else one for one in given]
        _check_size(prompts, request.n * (1 + (request.logprobs or 0) * request.echo))
        echoes = None
        if request.echo:
            if any(not 0 <= token < 2**31 for prompt in prompts for token in prompt):
                raise Error("the prompt has a token outside the model's vocabulary")
            texts = [one if isinstance(one, str) else None for one in given]
            echoes = [Echo.of(vocabulary, prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
        return Order(prompts, request.text_options, request.logprobs, echoes, grammar)

    def encode_chat(self, request: Conversation) -> list[int]:
        template = self._vocabulary.template
        if template and (unread := request.template_features.keys() - template.variables):
            raise Error(f"{min(unread)} is not supported: the model's chat template does not read it")
        try:
            messages = [message.for_template() for message in request.messages]
            messages, tools = history.for_template(
                self.dialect, messages, [tool.for_template() for tool in request.tools]
            )
        except (RecursionError, ValueError) as error:
            raise Error("the messages or the tools are nested too deeply") from error
        return self._vocabulary.encode_chat(messages, request.template_variables | tools)

    def _chat_prompt(self, request: Conversation) -> tuple[list[int], list[PromptEmbeddings]]:
        if not (urls := request.image_urls):
            return self.encode_chat(request), []
        if isinstance(self._vision, str):
            raise Error(f"image_url is not supported: {self._vision}")
        pictures = []
        for number, url in enumerate(urls, 1):
            try:
                pictures.append(Picture(f"picture {number}", bytes_of_url(url.url), url.detail))
            except Error as error:
                raise Error(f"cannot use picture {number}: {error}") from error
        return self._vision.show(self.encode_chat(request), pictures)

    def chat(self, request: ChatRequest) -> Order:
        (prompt, embeddings), dialect, schema = self._chat_prompt(request), self.dialect, request.answer_schema
        _check_size([prompt], request.n)
        order = Order(
            [prompt], request.text_options, request.top_logprobs if request.logprobs else None, embeddings=embeddings
        )
        if not (request.tools or self._splits or schema is not None):
            return order

        choice, is_harmony = request.tool_choice, dialect.format == "gpt-oss"
        functions = [tool.function for tool in request.tools if choice != "none"]
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        must_call, one_call = (
            choice not in ("auto", "none"),
            isinstance(choice, Tool) or not request.parallel_tool_calls,
        )
        begun = (
            not dialect.ends_with(prompt, "<|start|>assistant")
            if is_harmony
            else dialect.ends_with(prompt, dialect.think)
        )
        # gpt-oss starts a call with ordinary tokens, so only a grammar keeps it from one.
        is_forbidden = choice == "none" and bool(request.tools)
        is_strict = any(function.strict for function in functions) or (is_forbidden and is_harmony)

        grammar = None
        if must_call or schema is not None or is_strict:
            held = {
                function.name: arguments_schema(function.parameters or {})
                if must_call or function.strict
                else {"type": "object"}
                for function in functions
            }
            # Reasoning that is not split off would be a part of content that has to be JSON, or empty.
            has_room = self._splits or not (must_call or schema is not None)
            may_reason = has_room and (begun or (dialect.thinks and not dialect.ends_with(prompt, dialect.end_think)))
            grammar = chat_grammar(
                dialect, Wanted(held, must_call, one_call, None if must_call else schema, may_reason, begun)
            )
            begun = begun and (may_reason or is_harmony)

        expected = Expected(
            dialect,
            {function.name: function.parameters or {} for function in functions},
            splits_reasoning=self._splits,
            begun=begun,
            one_call=one_call,
            bare_calls=dialect.format == "llama3" or (dialect.format == "other" and grammar is None),
            json_content=schema is not None,
            show_special_tokens=order.text_options.show_special_tokens,
        )
        ends = [*order.text_options.stop_tokens, *([] if request.ignore_eos else dialect.end_tokens)]
        openers = [dialect.tokens[sign] for name, sign in SIGNS.items() if name != "gpt-oss" and sign in dialect.tokens]
        return replace(
            order,
            text_options=replace(order.text_options, marks=dialect.marks, stop_tokens=ends),
            grammar=grammar,
            expected=expected,
            bans=dict.fromkeys(openers, -math.inf) if is_forbidden else {},
        )
