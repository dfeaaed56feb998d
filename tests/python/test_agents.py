"""Tools, JSON answers and reasoning, through OpenAI's client."""

import contextlib
import functools
import json
from concurrent.futures import Future, ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from agent_support import MODELS, Puppet, client_of, record, tool, vocabulary_of
from released_support import call

import nibble
from nibble.llm import schemas
from nibble.llm.dialect import Dialect
from nibble.llm.masks import Masks
from nibble.llm.rules import Wanted, chat_grammar, json_grammar

HI = [{"role": "user", "content": "Hi"}]
PLACE = record(city={"type": "string", "maxLength": 6}, unit={"$ref": "#/$defs/unit"})
PLACE["$defs"] = {"unit": {"enum": ["C", "F"]}}
TOOLS = [tool("weather", PLACE, description="Tells <|end|>"), tool("weather_now")]
ARGUMENTS = '{"city": "Zürich", "unit": "C"}'
# Random weights would linger over spaces.
BRISK = {"logit_bias": dict.fromkeys(["9", "10", "32"], -100)}
ANSWERS = {
    "qwen": '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "llama3": '<|python_tag|>{"name": "weather", "parameters": %s}',
    "mistral": '[TOOL_CALLS][{"name": "weather", "arguments": %s}]',
    "mistral3": "[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]%s",
    "gpt-oss": "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>%s",
}
ANSWERS |= {"spelled": ANSWERS["qwen"], "toolless": ANSWERS["qwen"]}


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return {kind: vocabulary_of(kind, tmp_path_factory.mktemp("tokenizer")) for kind in MODELS}


@pytest.fixture(scope="module")
def serve(language_model, vocabularies):
    model = nibble.Core().compile_model(language_model, precision="f32")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind, splits):
            engine = Puppet(model, vocabularies[kind], 4000, 8, max_sequences=4, prefill_chunk=64)
            return stack.enter_context(
                client_of(stack.enter_context(contextlib.closing(engine)), reasoning_content=splits)
            )

        def get(kind, script=None, splits=False):
            (client := start(kind, splits)).engine.script = script
            return client

        yield get


def ask(client, messages=HI, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 300} | fields).choices[0]


def streamed(client, **fields):
    """The client's own sum of the chunks."""
    with client.chat.completions.stream(model="tiny", messages=HI, **{"max_tokens": 300} | fields) as stream:
        return stream.get_final_completion().choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("kind", MODELS)
def test_a_call_and_its_result(serve, kind):
    client = serve(kind, ANSWERS[kind] % ARGUMENTS)
    whole, pieces = ask(client, tools=TOOLS), streamed(client, tools=TOOLS)
    assert "Tells <|end|>" in client.engine.prompt and '"$defs"' in client.engine.prompt
    assert calls_of(whole) == calls_of(pieces) == [("weather", ARGUMENTS)]
    assert (whole.finish_reason, pieces.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
    number = whole.message.tool_calls[0].id
    assert number != pieces.message.tool_calls[0].id and (len(number) == 9) == kind.startswith("mistral")

    client.engine.script = "<|channel|>final<|message|>Warm" if kind == "gpt-oss" else "Warm"
    answer = ask(client, [*HI, whole.message, {"role": "tool", "tool_call_id": number, "content": "21°"}], tools=TOOLS)
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == ("Warm", None, "stop")
    assert client.engine.prompt.index("Zürich") < client.engine.prompt.index("21°")
    assert client.engine.prompt.count(number) == (0 if kind == "toolless" else 2)


@pytest.mark.parametrize("kind", MODELS)
def test_required_and_named_calls_meet_their_schema(serve, kind):
    client = serve(kind)
    # gpt-oss may always reason first, which random weights would never end.
    bias = {"logit_bias": BRISK["logit_bias"] | ({"257": 100} if kind == "gpt-oss" else {})}
    named = streamed(client, tools=TOOLS, tool_choice=tool("weather"), **bias)
    ((name, arguments),) = calls_of(named)
    assert (name, named.finish_reason) == ("weather", "tool_calls") and not named.message.content
    jsonschema.validate(json.loads(arguments), PLACE)
    required = ask(
        client, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, temperature=1, seed=1, **bias
    )
    assert calls_of(required) == [("weather_now", "{}")]


def test_several_calls_stream_under_their_own_indexes(serve):
    client = serve("qwen", "So\n" + ANSWERS["qwen"] % ARGUMENTS + ANSWERS["qwen"] % "{}")
    both = streamed(client, tools=TOOLS)
    assert (both.message.content, calls_of(both)) == ("So", [("weather", ARGUMENTS), ("weather", "{}")])
    first = ask(client, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(first), first.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")
    cut = ask(client, tools=TOOLS, max_tokens=42)
    assert (calls_of(cut), cut.finish_reason) == ([("weather", '{"ci')], "length")


def test_tool_choice_none_shows_the_tools_and_calls_none(serve):
    client, eager = serve("qwen"), {"tools": TOOLS, "max_tokens": 2, "logit_bias": {"258": 100}}
    assert ask(client, **eager).message.content == "<tool_call>" * 2
    assert "<tool_call>" not in ask(client, tool_choice="none", **eager).message.content
    assert "weather_now" in client.engine.prompt


def test_histories_take_the_shape_that_a_template_insists_on(serve):
    made = [{"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()} for name in "fg"]
    messages = [*HI, {"role": "assistant", "tool_calls": made, "reasoning_content": "Hm"}, *results]
    prompts = {}
    for kind in "gpt-oss", "mistral", "toolless":
        ask(serve(kind), messages, tools=TOOLS, max_tokens=1)
        prompts[kind] = serve(kind).engine.prompt
    places = [prompts["gpt-oss"].index(text) for text in ("Hmcall_f f{}", "call_f\nF", "call_g g{}", "call_g\nG")]
    assert places == sorted(places)
    assert "call_" not in prompts["mistral"]
    assert "user\n<tool_response>\nF\n</tool_response>\n<tool_response>\nG" in prompts["toolless"]


@pytest.mark.parametrize("kind", ["qwen", "spelled"])
def test_reasoning_comes_apart_only_with_the_option(serve, kind):
    said = "<think>\nHm.\n</think>\n\nSo."
    kept = ask(serve(kind, said)).message
    assert kept.content == said and not hasattr(kept, "reasoning_content")
    for message in ask(serve(kind, said, True)).message, streamed(serve(kind, said, True)).message:
        assert (message.reasoning_content, message.content) == ("Hm.", "So.")
    begun = ask(serve(kind, "Hm.</think>So.", True), extra_body={"chat_template_kwargs": {"think": True}}).message
    assert (begun.reasoning_content, begun.content) == ("Hm.", "So.")


def test_gpt_oss_keeps_its_content_without_the_option(serve):
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So."
    assert ask(serve("gpt-oss", said)).message.content == "analysisHm.assistantfinalSo."
    message = ask(serve("gpt-oss", said, True)).message
    assert (message.reasoning_content, message.content) == ("Hm.", "So.")


def test_json_answers(serve):
    class Answer(pydantic.BaseModel):
        sure: bool
        words: list[str] = pydantic.Field(min_length=2, max_length=2)

    client, closing = (
        serve("qwen"),
        {"max_tokens": 99, "logit_bias": BRISK["logit_bias"] | {str(ord('"')): 50, str(ord("}")): 40}},
    )
    parsed = client.chat.completions.parse(model="tiny", messages=HI, response_format=Answer, **closing).choices[0]
    assert isinstance(parsed.message.parsed, Answer) and parsed.finish_reason == "stop"
    assert ask(client, response_format={"type": "json_object"}, logit_bias={ord("}"): 50}).message.content == "{}"
    fields = {"response_format": as_format(PLACE), "min_tokens": 250, "ignore_eos": True}
    for choice in client.completions.create(
        model="tiny", prompt="a", n=3, temperature=2, seed=1, extra_body=fields
    ).choices:
        jsonschema.validate(json.loads(choice.text), PLACE)
    thinking = {"extra_body": {"chat_template_kwargs": {"think": True}}, "response_format": as_format({"const": 1})}
    assert ask(client, **thinking).message.content == "1"
    message = ask(serve("qwen", splits=True), logit_bias={"261": 100}, **thinking).message
    assert message.content == "1"


def test_requests_beside_a_grammar_get_what_they_get_alone(serve):
    client = serve("qwen")
    asked = [{"max_tokens": 3}, {"max_tokens": 60}, {"response_format": as_format(PLACE)}]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda fields: ask(client, **fields).message.content, asked))
    assert together == [ask(client, **fields).message.content for fields in asked]


def allowed_after(vocabulary, grammar, text):
    """The tokens that may follow, "end" if the answer is complete, or None if the grammar refuses the text."""
    dialect = Dialect(vocabulary)
    masks = masks_of(vocabulary, tuple(dialect.tokens.values()))
    constraint = masks.constrain(grammar).result()
    mask = constraint.first_mask
    for token in vocabulary.encode(text):
        if mask is None or not mask[token // 8] >> token % 8 & 1:
            return None
        constraint.advance(token, (future := Future()).set_result)
        mask = future.result()
    return "end" if mask is None else {token for token in range(1000) if mask[token // 8] >> token % 8 & 1}


@functools.cache
def masks_of(vocabulary, tags):
    return Masks(vocabulary.tokenizer, 1000, vocabulary.end_tokens, tags)


def accepts(vocabulary, grammar, text):
    allowed = allowed_after(vocabulary, grammar, text)
    return allowed == "end" or (allowed is not None and vocabulary.end_tokens[0] in allowed)


def test_a_json_string_takes_no_control_character_and_no_tag(vocabularies):
    allowed = allowed_after(vocabularies["qwen"], json_grammar({"type": "string"}), '"a')
    assert allowed.isdisjoint([*range(0x20), *range(256, 262)]) and {0x20, ord('"'), 0xC3, 999} <= allowed
    assert allowed_after(vocabularies["qwen"], json_grammar({"type": "object"}), "{" + " " * 41) is None


@pytest.mark.parametrize("kind", ["qwen", "spelled"])
def test_only_json_follows_reasoning(vocabularies, kind):
    grammar = chat_grammar(Dialect(vocabularies[kind]), Wanted(answer=PLACE, may_reason=True))
    for text in ARGUMENTS, f"<think>\n```a\n</think>\n\n{ARGUMENTS}":
        assert accepts(vocabularies[kind], grammar, text)
    assert allowed_after(vocabularies[kind], grammar, "<think>a</think>\n\n`") is None
    assert not accepts(vocabularies[kind], grammar, "<think>a")


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_that_may_choose_is_held_to_either_schema(vocabularies, kind):
    vocabulary, tools = vocabularies[kind], {"weather": PLACE, "weather_now": {"type": "object"}}
    final = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>" * (kind == "gpt-oss")
    for schema, answer in (None, "So, {a}"), (record(name={"type": "string"}), '{"name": "weather"}'):
        grammar = chat_grammar(Dialect(vocabulary), Wanted(tools, answer=schema))
        assert accepts(vocabulary, grammar, ANSWERS[kind] % ARGUMENTS)
        assert accepts(vocabulary, grammar, ANSWERS[kind].replace("<|python_tag|>", "") % ARGUMENTS)
        assert accepts(vocabulary, grammar, final + answer)
        assert not accepts(vocabulary, grammar, ANSWERS[kind] % ARGUMENTS.replace("C", "K"))


def test_a_strict_tool_is_held_to_its_schema_unasked(serve):
    fields = {"logit_bias": BRISK["logit_bias"] | {"258": 100}, "parallel_tool_calls": False}
    ((_, arguments),) = calls_of(ask(serve("qwen"), tools=[tool("weather", PLACE, strict=True)], **fields))
    jsonschema.validate(json.loads(arguments), PLACE)


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


def chain(length):
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(70), "64 levels"),
        (chain(2100), "4096 JSON objects"),
        ({"properties": dict.fromkeys(map(str, range(257)), True)}, "257 properties"),
        ({"const": "a" * 300_000}, "262144 bytes"),
        ({"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in "abcd"]} for i in range(20)]}, "too large"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "object"}, {"required": ["a"]}], "x-guidance": {"coerce_one_of": True}}, "anyOf is"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/none"}, "none"),
        ({"type": "text"}, "Invalid type"),
        ({"const": float("nan")}, "not valid JSON"),
    ],
)
def test_a_schema_that_cannot_be_enforced_gets_a_400(serve, schema, cause):
    as_tool = {"tools": [*TOOLS, tool("odd", record(a=schema))], "tool_choice": "required"}
    for fields, what in ({"response_format": as_format(schema)}, "response_format"), (as_tool, "tool odd"):
        if "$" in json.dumps(schema)[:3] and "tools" in fields:
            continue
        status, reply = call(serve("qwen").port, "/v1/chat/completions", {"messages": HI, "stream": True} | fields)
        assert status == 400 and cause in reply["error"]["message"] and what in reply["error"]["message"]


def test_schemas_at_the_limits_and_unknown_formats_are_taken(serve):
    odd = record(format={"type": "string", "format": "path", "maxLength": 1}, a={"const": {"format": "x"}})
    assert json.loads(ask(serve("qwen"), response_format=as_format(odd)).message.content)["a"] == {"format": "x"}
    for schema in chain(schemas.MOST_OBJECTS // 2 - 2), {"const": "a" * 250_000}, {"pattern": "^(a{1000}){1000}$"}:
        assert ask(serve("qwen"), response_format=as_format(schema), max_tokens=2).message.content


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "not among the tools"),
        ({"tools": TOOLS * 2}, "two tools are named weather"),
        ({"tools": [tool('a"\nstart: b')]}, "name"),
        ({"tools": [{"type": "web_search"}]}, "function"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
    ],
)
def test_bad_tools_and_formats_are_named(serve, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(serve("qwen"), **fields)
