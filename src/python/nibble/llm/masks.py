"""Turns grammars into masks of tokens, through llguidance, on threads of their own."""

import os
import queue
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cached_property, lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from nibble import Error
from nibble.llm.rules import Grammar, json_grammar
from nibble.llm.tokenizer import ModelTokenizer

# llguidance follows a chain of $ref by recursion. This holds the longest that the schemas' limits allow, many times.
STACK_BYTES = 256 << 20
KEPT_GRAMMARS = 32


class Workers:
    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.post = self._tasks.put
        """A task must not raise."""
        usual = threading.stack_size(STACK_BYTES)
        try:
            for _ in range(count):
                threading.Thread(target=self._work, daemon=True).start()
        finally:
            threading.stack_size(usual)

    def _work(self) -> None:
        while True:
            self._tasks.get()()


class _Pieces:
    """A vocabulary as TokenizerWrapper takes it. The grammars never have it encode."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: Collection[int], end: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, sorted(special), end

    def __call__(self, _: bytes) -> list[int]:
        return []


def _cause(matcher: LLMatcher) -> str:
    """Without the place in a grammar that the user has never seen, or advice on options that they cannot set."""
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error().partition("\n")[0])
    line = re.sub(r"\. Enable 'coerce_one_of'.*", " unless their options plainly exclude each other; anyOf is", line)
    return "no text meets it" if line.startswith("NoExtension") else line[:300]


class GrammarConstraint:
    """An engine.Constraint."""

    def __init__(self, matcher: LLMatcher, first_mask: bytes, workers: Workers) -> None:
        self._start, self.first_mask, self._workers = matcher, first_mask, workers

    def copy(self) -> "GrammarConstraint":
        """For another answer, from the start."""
        return GrammarConstraint(self._start, self.first_mask, self._workers)

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def _mask_after(self, token: int) -> bytes | None:
        matcher = self._matcher
        matcher.consume_token(token)
        mask = None if matcher.is_stopped() else matcher.compute_bitmask()[: len(self.first_mask)]
        if matcher.is_error():
            raise Error(f"the answer cannot be held to its schema any further: {_cause(matcher)}")
        return None if matcher.is_stopped() else mask

    def advance(self, token: int, then: Callable[[bytes | Exception | None], None]) -> None:
        def task() -> None:
            try:
                then(self._mask_after(token))
            except BaseException as error:  # A panic in Rust is no Exception.
                then(error if isinstance(error, Exception) else Error(f"llguidance failed: {error}"))

        self._workers.post(task)


class Masks:
    def __init__(
        self, tokenizer: ModelTokenizer, size: int, end_tokens: Collection[int], tags: Collection[int]
    ) -> None:
        """For logits of this `size`. A grammar's text matches no special token and none of the `tags`."""
        ends = sorted(token for token in end_tokens if token < size)
        pieces = [tokenizer.piece(token) for token in range(size)]
        if not ends:  # llguidance needs one, and the model will never draw it.
            ends, pieces = [size], [*pieces, b"<end>"]
        special = {token for token in (*tokenizer.special, *tags, *ends) if token < len(pieces)}
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Pieces(pieces, special, ends[0])), eos_token=ends)
        self._mask_bytes = (size + 31) // 32 * 4
        # A slow grammar must not hold up the masks of answers that are under way.
        self._compilers, self._maskers = Workers(2), Workers(min(os.cpu_count() or 1, 4))
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def _compile(self, lark: str) -> GrammarConstraint | str:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        mask = matcher.compute_bitmask()[: self._mask_bytes]
        return _cause(matcher) if matcher.is_error() else GrammarConstraint(matcher, mask, self._maskers)

    def _fulfil(self, grammar: Grammar, future: "Future[GrammarConstraint]") -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if isinstance(result := self._compiled(grammar.lark), str):
                raise Error(f"{self._culprit(grammar, result)} cannot be enforced: {result}")
            future.set_result(result.copy())
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else Error(f"llguidance failed: {error}"))

    def _culprit(self, grammar: Grammar, cause: str) -> str:
        if len(grammar.schemas) == 1:
            return next(iter(grammar.schemas))
        fails = (what for what, schema in grammar.schemas.items() if self._compile(json_grammar(schema).lark) == cause)
        return next(fails, "the request's schemas together")

    def constrain(self, grammar: Grammar) -> "Future[GrammarConstraint]":
        future: Future[GrammarConstraint] = Future()
        self._compilers.post(partial(self._fulfil, grammar, future))
        return future
