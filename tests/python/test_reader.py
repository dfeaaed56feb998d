"""Answers are taken apart the same wherever they are cut."""

import json

import pytest
from agent_support import MODELS, vocabulary_of

from nibble.llm.dialect import Dialect
from nibble.llm.reader import Expected, Reader
from nibble.llm.text import TextStream, Vocabulary

ARGUMENTS = r'{"city": "Zü\"r}ich </tool_call>\\", "days": [1, {"a": null}]}'
TOOLS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}, "now": {}}
WEATHER, NOW = ("weather", ARGUMENTS), ("now", "{}")
CALL = '{"name": "weather", "arguments": ' + ARGUMENTS + "}"
LLAMA_CALL = CALL.replace("arguments", "parameters")
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n[1]\n</parameter>\n"


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return {kind: vocabulary_of(kind, tmp_path_factory.mktemp("tokenizer")) for kind in MODELS}


def read(expected, pieces):
    reader, texts, calls = Reader(expected), {"reasoning_content": "", "content": ""}, []
    for kind, text in [part for piece in pieces for part in reader.push(piece)] + reader.push("", last=True):
        if kind == "name":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + text
        else:
            texts[kind] += text
    return *texts.values(), calls


def read_every_way(vocabulary, answer, **options):
    dialect = Dialect(vocabulary)
    usual = {"tools": TOOLS, "splits_reasoning": True, "bare_calls": dialect.format in ("llama3", "other")}
    expected, stream = Expected(dialect, **usual | options), TextStream(vocabulary, [], marks=dialect.marks)
    by_token = [stream.push(token) for token in vocabulary.encode(answer)]
    text = "".join(by_token)
    whole = read(expected, [text])
    for pieces in by_token, *([text[:cut], text[cut:]] for cut in range(len(text))):
        assert read(expected, pieces) == whole, pieces
    return whole


def test_the_template_and_the_tokens_tell_the_format(vocabularies):
    formats = ["qwen", "qwen", "llama3", "mistral", "mistral", "gpt-oss", "other"]
    assert [Dialect(vocabulary).format for vocabulary in vocabularies.values()] == formats


def test_a_format_that_only_borrows_qwens_tags_is_another(with_files):
    template = "{% if tools %}<tool_call>name<arg_key>{% endif %}"
    assert Dialect(Vocabulary(with_files(tokenizer_config={"chat_template": template}))).format == "other"


@pytest.mark.parametrize(
    ("kind", "answer", "reasoning", "content", "calls"),
    [
        *(
            (kind, *case)
            for kind in ("qwen", "spelled", "toolless")
            for case in [
                (f"<tool_call>\n{CALL}\n</tool_call>", "", "", [WEATHER]),
                (f"<think>\nHm.\n</think>\n\nLet me.\n<tool_call>{CALL}</tool_call>\n", "Hm.", "Let me.", [WEATHER]),
                (f'<tool_call>{CALL}</tool_call>\n<tool_call>{{"name":"now"}}</tool_call>', "", "", [WEATHER, NOW]),
            ]
        ),
        ("qwen", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', "", "", [WEATHER]),
        ("qwen", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", "", [WEATHER]),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a": [1</tool_call>So', "", "So", [("now", '{"a": [1')]),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a', "", "", [("now", '{"a')]),
        ("qwen", XML + "</function>\n</tool_call>", "", "", [("weather", '{"city": "12", "days": [1]}')]),
        ("qwen", f"<think><tool_call>{CALL}</tool_call>", f"<tool_call>{CALL}</tool_call>", "", []),
        ("llama3", LLAMA_CALL, "", "", [WEATHER]),
        ("llama3", f'<|python_tag|>{LLAMA_CALL}; {{"type": "function", "name": "now"}}', "", "", [WEATHER, NOW]),
        ("toolless", f" {CALL}", "", "", [WEATHER]),
        ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "now", "arguments": {{}}, "id": "a"}}]', "", "", [WEATHER, NOW]),
        (
            "mistral3",
            f"So[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a[ARGS]{{}}",
            "",
            "So",
            [WEATHER, NOW],
        ),
        ("gpt-oss", f"{THOUGHT}<|channel|>final<|message|>Hi <b>", "Hm.", "Hi <b>", []),
        (
            "gpt-oss",
            f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
            *("Hm.", "", [WEATHER]),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant to=functions.now"
            "<|channel|>commentary<|message|>{}",
            *("", "So", [NOW]),
        ),
        ("gpt-oss", f"{THOUGHT}<|channel|>fin", "Hm.", "", []),
    ],
)
def test_calls_and_reasoning(vocabularies, kind, answer, reasoning, content, calls):
    assert read_every_way(vocabularies[kind], answer) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("spelled", " a <tool_ca <thin \n"),
        ("qwen", "Write <tool_call> and </tool_call>, or <think>. "),
        ("qwen", '<tool_call>\n{"nome": 1}\n</tool_call>'),
        ("qwen", '<tool_call>{"name": "wea'),
        ("qwen", CALL),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "now", "age": 3}\n'),
        ("llama3", '{"name": '),
        ("mistral", "[a] [TOOL"),
        ("gpt-oss", "No header"),
    ],
)
def test_what_is_no_call_stays_content(vocabularies, kind, answer):
    assert read_every_way(vocabularies[kind], answer) == ("", answer, [])


def test_what_a_request_expects(vocabularies):
    qwen, call = vocabularies["qwen"], f"<tool_call>{CALL}</tool_call>"
    thought = f"<think>\n{call}\n</think>\n\nSo"
    assert read_every_way(qwen, thought + call, splits_reasoning=False) == ("", thought, [WEATHER])
    assert read_every_way(qwen, "Hm\n</think>\nSo", begun=True) == ("Hm", "So", [])
    assert read_every_way(qwen, call * 2, one_call=True) == ("", "", [WEATHER])
    assert read_every_way(qwen, call, tools={}) == ("", call, [])
    text = '["<tool_call><function=now>"]'
    assert read_every_way(qwen, text, json_content=True) == ("", text, [])


def test_a_special_token_is_not_its_spelling(vocabularies):
    vocabulary = vocabularies["mistral"]
    dialect, spelled = Dialect(vocabulary), f"[TOOL_CALLS][{CALL}]"
    stream = TextStream(vocabulary, [], marks=dialect.marks)
    assert read(Expected(dialect, TOOLS), map(stream.push, spelled.encode())) == ("", spelled, [])
