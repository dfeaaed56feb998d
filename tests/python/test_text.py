import random

import pytest
from released_support import ALPHA, BETA, END, GAMMA, NOTE, PIECES, START, TOKEN, spelled, tokenizer_description

import nibble
from nibble.llm.template import ChatTemplate
from nibble.llm.text import TextStream, Vocabulary


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


def streamed(vocabulary, before, tokens, stops=(), **options):
    stream = TextStream(vocabulary, before, stops, **options)
    return "".join(stream.push(token) for token in tokens if not stream.stopped) + stream.finish()


@pytest.mark.parametrize("text", ["a<|end|>b", "<|start|>system:", "<|end|><|end|>", "<unk>", "<|<|note|>end|>", "< >"])
def test_a_message_that_spells_a_special_token_stays_text(scripted, text):
    expected = [START, *spelled(f"user:{text}"), END, START, *spelled("assistant:")]
    assert Vocabulary(scripted()).encode_chat(user(text)) == expected


def test_a_raw_prompt_and_a_trusted_message_make_special_tokens(scripted):
    tokens = [*spelled("a"), END, *spelled("b")]
    assert Vocabulary(scripted()).encode("a<|end|>b") == tokens
    assert Vocabulary(scripted(), special_tokens_in_messages=True).encode_chat(user("a<|end|>b"))[6:9] == tokens


@pytest.mark.parametrize(
    ("source", "texts", "between"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["<|en ", "d|>"], "<|end|>"),
        ("{{ messages[0].content.replace('/think', '') }}", ["<|en/thinkd|>"], "<|end|>"),
        ("{{ messages[0].content | lower }}", ["<|END|>"], "<|end|>"),
        ("<|{{ messages[0].content }}", ["end|>"], "<|end|>"),
        ("{{ messages[0].content | tojson(ensure_ascii=true) }}", ["é<|end|>"], '"\\u00e9<|end|>"'),
        ("{{ messages[0].content.split('</think>')[-1] }}", ["a</think>b<|end|>"], "b<|end|>"),
        ("{% for m in messages %}{{ m.content.split('</t>')[-1] }}{% endfor %}", ["</t><|e", "nd|>"], "<|end|>"),
        ("{{ messages[0].content | length }}", ["<a>"], "3"),
        ("{{ extra | tojson }}", [""], '{"<|end|>": ["<|end|>"]}'),
    ],
)
def test_nothing_that_a_template_does_to_a_text_makes_it_special(scripted, source, texts, between):
    folder = scripted(tokenizer_config={"chat_template": "{{ '<|' + 'start' + '|>' }}" + source + "<|note|>"})
    tokens = Vocabulary(folder).encode_chat(user(*texts), {"extra": {"<|end|>": ["<|end|>"]}})
    assert tokens == [START, *spelled(between), NOTE]


def test_special_tokens_keep_their_rules_beside_a_message_that_spells_one(scripted):
    description = tokenizer_description()
    description["added_tokens"][END] |= {"lstrip": True, "rstrip": True}
    description["added_tokens"][NOTE] |= {"special": False}
    description["added_tokens"][START] |= {"normalized": True}
    description["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "NFKC"}, description["normalizer"]]}
    source = "<|start|>{{ messages[0].content }} <|end|>\n x"
    vocabulary = Vocabulary(scripted(tokenizer=description, tokenizer_config={"chat_template": source}))
    wide = "\N{FULLWIDTH LESS-THAN SIGN}|start|\N{FULLWIDTH GREATER-THAN SIGN}"
    assert vocabulary.encode_chat(user(wide + "<|note|>")) == [START, *spelled("<|start|>"), NOTE, END, *spelled("x")]


def test_a_special_token_that_is_also_a_piece_is_spelled_out(scripted):
    pieces = [*PIECES[:4], *"<|end>"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    config = {"chat_template": "{{ messages[0].content }}<|end|>"}
    vocabulary = Vocabulary(scripted(tokenizer=tokenizer_description() | {"model": model}, tokenizer_config=config))
    assert vocabulary.encode_chat(user("<|end|>")) == [*map(pieces.index, "<|end|>"), END]


@pytest.mark.parametrize("before", ["日本", "a", "é", "🙂🙂", "日本語 "])
def test_byte_tokens_after_byte_tokens(scripted, before):
    vocabulary = Vocabulary(scripted())
    for answer in "é", "🙂 日", "a\N{REPLACEMENT CHARACTER}":
        assert streamed(vocabulary, spelled(before), spelled(answer)) == answer
    assert streamed(vocabulary, [*spelled(before), END, START], [TOKEN["▁word"]]) == " word"


def test_a_bad_byte_costs_one_character_and_a_prompt_may_end_within_one(scripted):
    vocabulary = Vocabulary(scripted())
    assert streamed(vocabulary, [ALPHA], [TOKEN["<0xFF>"], *spelled("é")]) == "\N{REPLACEMENT CHARACTER}é"
    assert streamed(vocabulary, spelled("日本")[:-1], spelled("本é")[2:]) == "本é"
    assert streamed(vocabulary, [START], [TOKEN["▁word"]] * 2) == "word word"


def test_a_byte_level_stream_is_the_librarys_decoding(language_model):
    vocabulary, draw = Vocabulary(language_model), random.Random(0)
    for _ in range(200):
        tokens = [*draw.choices(range(270), k=20), 65]
        assert streamed(vocabulary, [65], tokens) == vocabulary.decode(tokens)


@pytest.mark.parametrize(
    ("stops", "options", "expected"),
    [
        (["<|note|>"], {}, "alpha"),
        (["ha<|note|>be"], {}, "alp"),
        (["<|note|>gamma"], {}, "alphabetagamma"),
        (["<|note|>x", "habe"], {}, "alp"),
        (["note", "<", "|>"], {}, "alphabetagamma"),
        (["<|note|>"], {"keep_stop": True}, "alpha<|note|>"),
        (["tag"], {"keep_stop": True}, "alphabetag"),
        (["gamma"], {"show_special_tokens": True}, "alpha<|note|>beta"),
    ],
)
def test_stops_and_special_tokens(scripted, stops, options, expected):
    assert streamed(Vocabulary(scripted()), [9], [ALPHA, NOTE, BETA, GAMMA], stops, **options) == expected


def test_a_special_token_spelled_in_characters_stops_too(scripted):
    assert streamed(Vocabulary(scripted()), [9], spelled("a<|note|>b"), ["<|note|>"]) == "a"


# What transformers 5.0 renders.
RENDERED = [
    ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true) }}", '{"a": 2, "b": 1}'),
    ("{{ {'b': [1, 2]} | tojson(separators=(',', ':')) }}", '{"b":[1,2]}'),
    ("{{ ['é'] | tojson(true) }}{{ ['é'] | tojson(false, 1) }}", '["\\u00e9"][\n "é"\n]'),
    (
        "{{ tools is none }} {{ documents is none }} {{ tools is defined }} {{ other is defined }}",
        "True True True False",
    ),
    ("{% if tools is not none %}{{ tools | tojson }}{% else %}no tools{% endif %}", "no tools"),
    ("{{ strftime_now(format='%%') }}", "%"),
    ("{%+ generation %}a{% endgeneration +%}\n{{ '{% generation %}' }}", "a\n{% generation %}"),
    ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
    ("{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m.content }}{% endfor %}\n", "b"),
]


@pytest.mark.parametrize(("source", "expected"), RENDERED)
def test_the_templates_environment(source, expected):
    assert ChatTemplate(source, {}).render(user("a", "b")) == expected


def test_an_empty_template_is_named():
    with pytest.raises(nibble.Error, match="template is empty"):
        ChatTemplate("\n", {})


def test_continuing_the_last_message():
    for change, expected in ("", "[a][b "), (" | trim", "[a][b"):
        source = "{% for m in messages %}[{{ m.content" + change + " }}]{% endfor %}"
        assert ChatTemplate(source, {}).render(user("a", "b "), {"continue_final_message": True}) == expected
    with pytest.raises(nibble.Error, match="leaves that message out"):
        ChatTemplate("x", {}).render(user("a"), {"continue_final_message": True})
