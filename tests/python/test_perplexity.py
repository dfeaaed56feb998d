import math

import pytest
from released_support import PIECES, START, spelled, tokenizer_description

from nibble.llm.perplexity import cut_into_windows
from nibble.llm.text import Vocabulary


def test_each_token_is_scored_once(scripted):
    a, b, c, d, e, f = spelled("abcdef")
    assert cut_into_windows(Vocabulary(scripted()), "abcdef", 3) == [[a, b, c], [c, d, e], [e, f]]
    start = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    adds_start = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|start|>": {"id": "<|start|>", "ids": [START], "tokens": ["<|start|>"]}},
    }
    vocabulary = Vocabulary(scripted(tokenizer=tokenizer_description() | {"post_processor": adds_start}))
    assert cut_into_windows(vocabulary, "abcde", 3) == [[START, a, b], [START, c, d], [START, e]]


def test_the_command_gives_the_models_perplexity(scripted, run_llm, tmp_path):
    # The model gives a logit of 8 to what its script says, and 0 to all else. That is right for four tokens of seven.
    a, b, end = spelled("ab\n")
    model = scripted({a: b, b: end})
    wanted = (math.exp(8) + len(PIECES) - 1) / math.exp(8 * 4 / 7)
    for data, options in (b"ab\nxab\nx", []), (b"\xef\xbb\xbfab\r\nxab\r\nx", ["--context", 4, "--prefill-chunk", 2]):
        (path := tmp_path / "text.txt").write_bytes(data)
        status, out, err = run_llm("perplexity", model, path, *options)
        assert (status, float(out)) == (0, pytest.approx(wanted, rel=1e-5))
        assert "Scoring tokens" in err and "over 7 tokens" in err
    for data, options, cause in (
        (b"a", [], "none to predict"),
        (b"\xff", [], "utf-8"),
        (b"ab", ["--context", 1], "of 1"),
    ):
        path.write_bytes(data)
        status, out, err = run_llm("perplexity", model, path, *options)
        assert (status, out) == (1, "") and cause in err
