"""The fields of OpenAI's, vLLM's and llama.cpp's servers that a request may carry and Nibble does not act on."""

from collections.abc import Iterable
from itertools import islice

from nibble.llm import settings
from nibble.llm.log import log

# What would change an answer if it were honoured, with the values that ask for nothing. A route that knows one
# of these, as chat does `tools`, never looks it up here.
UNSUPPORTED: dict[str, list[object]] = {
    # OpenAI's.
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # vLLM's.
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_reasoning": [True],
    "length_penalty": [1],
    "logits_processors": [[]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "repetition_detection": [],
    "return_token_ids": [False],
    "structural_tag": [],
    "structured_outputs": [{}],
    "thinking_token_budget": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    # llama.cpp's.
    "adaptive_target": [-1],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "json_schema": [],
    "lora": [[]],
    "mirostat": [0],
    "n_cmpl": [1],
    "n_indent": [0],
    "n_probs": [0],
    "reasoning_budget": [-1],
    "reasoning_format": ["none"],
    "repeat_last_n": [-1],
    "samplers": [],
    "t_max_predict_ms": [0, -1],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [0, -1],
    "typ_p": [1],
    "xtc_probability": [0],
    # transformers' names.
    "min_new_tokens": [0],
    **settings.UNSUPPORTED,
    **settings.UNSUPPORTED_IN_SAMPLING,
}
UNSUPPORTED_IN_MESSAGES: dict[str, list[object]] = {
    "audio": [],
    "function_call": [],
    "images": [[]],
    "partial": [False],
    "prefix": [False],
}


class UnknownFields:
    """Names each other field in the log, once. Clients choose the names, so their number and length are bounded."""

    MOST, LONGEST = 100, 64

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, names: Iterable[str]) -> None:
        unknown = (name[: self.LONGEST] for name in names if name != "model" and name not in UNSUPPORTED)
        for name in islice((name for name in unknown if name not in self._logged), self.MOST - len(self._logged)):
            self._logged.add(name)
            log(f"ignoring the unknown request field {name!r}")
