"""How a model writes its reasoning and its calls of tools.

| format | a call |
| --- | --- |
| qwen | <tool_call>{"name": N, "arguments": A}</tool_call>, or within those tags <function=N><parameter=K>V... |
| llama3 | {"name": N, "parameters": A} at the start of the answer, perhaps after <|python_tag|> |
| mistral | [TOOL_CALLS][{"name": N, "arguments": A}, ...], or [TOOL_CALLS]N[ARGS]A |
| gpt-oss | <|channel|>commentary to=functions.N <|constrain|>json<|message|>A<|call|> |
| other | Any of the first three is read, and a call that is forced is written as Qwen's. |
"""

import secrets
import string
from collections.abc import Sequence

from nibble.llm.scanner import FIRST_MARK
from nibble.llm.text import Vocabulary

SIGNS = {"gpt-oss": "<|channel|>", "mistral": "[TOOL_CALLS]", "qwen": "<tool_call>", "llama3": "<|python_tag|>"}
"""What gives a format away in a template or a tokenizer."""
FORMATS = list(SIGNS)
TAGS = {
    "qwen": ["<tool_call>", "</tool_call>"],
    "llama3": ["<|python_tag|>"],
    "mistral": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    "gpt-oss": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
}
TAGS["other"] = [*TAGS["qwen"], *TAGS["llama3"], *TAGS["mistral"]]
# Not every export lists these among its end tokens.
ENDS = {"llama3": ["<|eom_id|>"], "gpt-oss": ["<|call|>", "<|return|>"]}
MISTRAL_ID_LENGTH = 9


def _format_of(source: str, reads_tools: bool, added: dict[str, int]) -> str:
    named = [name for name, sign in SIGNS.items() if sign in source]
    if "gpt-oss" in named or (SIGNS["gpt-oss"] in added and "<|message|>" in added):
        return "gpt-oss"
    if not reads_tools or "<arg_key>" in source:  # GLM has a format of its own within Qwen's tags.
        return "other"
    named += ["llama3"] if "<|start_header_id|>" in source else []
    return next(iter(named + [name for name, sign in SIGNS.items() if sign in added]), "other")


class Dialect:
    def __init__(self, vocabulary: Vocabulary, format: str | None = None) -> None:
        """Without a `format`, the template and the tokenizer tell."""
        self._tokenizer, template = vocabulary.tokenizer, vocabulary.tool_template
        self.source = template.source if template else ""
        self.reads_tools = template is not None and "tools" in template.variables
        """If the template does not, the server describes the tools itself."""
        added = self._tokenizer.added
        self.format = format or _format_of(self.source, self.reads_tools, added)
        self.think, self.end_think = ("[THINK]", "[/THINK]") if "[THINK]" in added else ("<think>", "</think>")
        self.thinks = self.end_think in added or self.think in self.source or self.end_think in self.source
        self.tokens = {tag: added[tag] for tag in [*TAGS[self.format], self.think, self.end_think] if tag in added}
        """The tags that are tokens. The model spells the others."""
        special = [token for token in self.tokens.values() if token in self._tokenizer.special]
        self.marks = {token: chr(FIRST_MARK + number) for number, token in enumerate(special)}
        """As for TextStream."""
        self.end_tokens = [added[tag] for tag in ENDS.get(self.format, []) if tag in added]

    def mark(self, tag: str) -> str:
        """The tag as it shows in a text with `marks`."""
        return self.marks.get(self.tokens.get(tag, -1), tag)

    def unmarking(self, show_special_tokens: bool) -> dict[int, str]:
        """For str.translate."""
        special = self._tokenizer.special
        return {ord(mark): special[token] if show_special_tokens else "" for token, mark in self.marks.items()}

    def ends_with(self, prompt: Sequence[int], tag: str) -> bool:
        return b"".join(map(self._tokenizer.piece, prompt[-len(tag) - 8 :])).rstrip().endswith(tag.encode())

    def new_call_id(self) -> str:
        """Mistral's templates insist on their kind."""
        prefix, length = ("", MISTRAL_ID_LENGTH) if self.format == "mistral" else ("call_", 24)
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
