"""Turns prompts into requests of a nibble.Engine, and its events into text. A thread of its own does the stepping."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

from nibble import CompiledModel, Core, EngineEvent, EngineStatistics, Error, OutOfMemory, PromptEmbeddings
from nibble.llm.answer import Answer, TextOptions
from nibble.llm.scores import ScoreKeeper
from nibble.llm.settings import DEFAULT_CONTEXT, Sampling, context_length, recommended_sampling
from nibble.llm.text import Vocabulary
from nibble.llm.warm_up import PROBE, warm_up
from nibble.runtime import Draft

__all__ = [
    "DEFAULT_CONTEXT",
    "Engine",
    "Event",
    "Job",
    "PromptTooLong",
    "QueueFull",
    "Sampling",
    "Summary",
    "context_length",
    "recommended_sampling",
]

DEFAULT_MAX_SEQUENCES, DEFAULT_PREFILL_CHUNK = 256, 512
SECONDS_BETWEEN_PROBES = 1


class QueueFull(Error):
    """Too many prompts are waiting."""


class PromptTooLong(Error):
    """The prompt leaves no room in the model's context, or in the KV cache."""


@dataclass(frozen=True)
class Summary:
    reason: Literal["stop", "length", "cancelled"]
    prompt_tokens: int
    reused_tokens: int = 0
    times: Sequence[float] = ()
    """When each token arrived, in seconds."""


Event = str | Summary | Exception


class Constraint(Protocol):
    """Says which tokens one answer may have, in masks as nibble.Engine takes them."""

    first_mask: bytes

    def advance(self, token: int, then: Callable[[bytes | Exception | None], None]) -> None:
        """Returns at once. Any thread later calls `then` with the next mask, or with None if the answer is complete."""


@dataclass(eq=False)
class Job:
    prompt: list[int]
    sampling: Sampling
    stops: Sequence[str]
    emit: Callable[[Event], object]
    """Gets pieces of text, and last a Summary or an exception. It runs on the engine's thread, so all jobs wait."""
    cancelled: bool = False
    answering: bool = False
    text_options: TextOptions = field(default_factory=TextOptions)
    flush: Callable[[], object] | None = None
    """Called after a step's events have all been emitted, and only once for all the jobs that share it."""
    constraint: Constraint | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """As for nibble.Engine. With `logprobs`, the pieces of text are ScoredText, which carries both."""
    embeddings: Sequence[PromptEmbeddings] = ()
    times: list[float] = field(default_factory=list, init=False)
    """When each token so far has arrived."""


@dataclass
class _Request:
    job: Job
    answer: Answer
    scores: ScoreKeeper | None
    start: float = field(default_factory=time.perf_counter)
    verdict: Exception | Literal["stop"] | None = None
    """Why its constraint has had it cancelled."""

    def take(self, event: EngineEvent, now: float) -> Summary | Exception | None:
        """Emits the event's text. Returns how the job has ended, if it has."""
        job, answer, scores, token = self.job, self.answer, self.scores, event.token
        if scores:
            scores.note(event, answer.position)
        if token is not None and not job.cancelled:
            job.answering = True
            job.times.append(now - self.start)
            if text := answer.push(token):
                job.emit(scores.attach(text) if scores else text)
        if event.end is None and not answer.stopped:
            return None
        if not job.cancelled and isinstance(error := event.error or self.verdict, Exception):
            return error
        rest = answer.finish()
        if rest or scores:
            job.emit(scores.attach_all(rest, answer.stopped) if scores else rest)
        reason: Literal["stop", "length", "cancelled"]
        reason = "stop" if answer.stopped or self.verdict == "stop" else "cancelled" if job.cancelled else "length"
        return Summary(reason, len(job.prompt), event.cached_tokens, job.times)


class Engine:
    def __init__(
        self,
        model: CompiledModel,
        vocabulary: Vocabulary,
        context: int,
        queue_limit: int = 0,
        *,
        max_sequences: int | None = None,
        prefill_chunk: int = DEFAULT_PREFILL_CHUNK,
        draft: Draft = "none",
        draft_tokens: int | None = None,
    ) -> None:
        """Up to `max_sequences` jobs run at once, and `queue_limit` more may wait.

        Without `max_sequences` it holds `queue_limit` + 1 jobs in all, and runs up to 256 of them at once.
        """
        self.vocabulary, self.context = vocabulary, context
        self.device = Core().get_device_info(model.device).name
        self._capacity = queue_limit + (1 if max_sequences is None else max_sequences)
        if max_sequences is None:
            max_sequences = min(self._capacity, DEFAULT_MAX_SEQUENCES)
        self._prefill_chunk = prefill_chunk
        self.vocabulary_size = (model.output().shape or [0])[-1]
        self._engine = model.create_engine(
            step_rows=prefill_chunk, max_sequences=max_sequences, draft=draft, draft_tokens=draft_tokens
        )
        self.batching = self._engine.batching()
        """Whether jobs share steps or take turns, and why."""
        self.takes_turns = self.batching.startswith("Requests take turns")
        self.recomputes = "an inference over the whole text" in self.batching
        long_prompt = [self.vocabulary_size - 1] * min(prefill_chunk, context - 1)
        warm_up(self._engine, 1 if self.takes_turns else max_sequences, long_prompt, draft != "none")
        self.failure: str | None = None
        """Why the device cannot generate at all, while that is so."""
        self._probe: int | None = None
        self._closed = False
        self._requests: dict[int, _Request] = {}
        self._numbers: dict[Job, int] = {}
        self._stepping = False
        self._changed = threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def load(self) -> int:
        """The jobs that are running or waiting."""
        return len(self._requests)

    def statistics(self) -> EngineStatistics:
        return self._engine.statistics()

    def submit(self, job: Job, *others: Job) -> None:
        """The `others` are let in with the first, even beyond the queue's limit. If one fails, all are cancelled."""
        for each in job, *others:
            self._check(each)
        self._add(job, self._capacity)
        try:
            for other in others:
                self._add(other, math.inf)
        except Error:
            for each in job, *others:
                self.cancel(each)
            raise

    def _check(self, job: Job) -> None:
        if not job.prompt or not 0 <= min(job.prompt) <= max(job.prompt) < self.vocabulary_size:
            raise Error(f"the prompt is empty, or has a token outside the model's {self.vocabulary_size}")
        if len(job.prompt) >= self.context + (job.sampling.max_new_tokens == 0):
            raise PromptTooLong(
                f"the prompt has {len(job.prompt)} tokens and is too long: "
                f"the model's context length is {self.context}, the answer included"
            )

    def _add(self, job: Job, capacity: float) -> None:
        answer = Answer(self.vocabulary, job.prompt, job.stops, job.text_options)
        options = answer.generation_options(job.sampling, self.context)
        options |= {"logprobs": job.logprobs, "prompt_logprobs": job.prompt_logprobs, "embeddings": job.embeddings}
        if job.constraint:
            options["allowed"] = job.constraint.first_mask
        job.times = []
        with self._changed:
            if self.load >= capacity:
                raise QueueFull(f"the queue is full: {self.load} requests are running or waiting")
            try:
                number = self._engine.add(job.prompt, prefill_chunk=self._prefill_chunk, **options)
            except OutOfMemory as error:
                raise PromptTooLong(str(error)) from error
            self._requests[number] = _Request(job, answer, None if job.logprobs is None else ScoreKeeper())
            self._numbers[job] = number
            if job.cancelled:
                self._engine.cancel(number)
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        """The next step ends it. What it has computed stays cached."""
        with self._changed:
            job.cancelled = True
            if job in self._numbers:
                self._engine.cancel(self._numbers[job])

    def close(self) -> None:
        """Cancels every job, and waits until the device is idle."""
        with self._changed:
            self._closed = True
            for job in self._numbers:
                self.cancel(job)
            self._changed.wait_for(lambda: self._engine.idle() and not self._stepping)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._stepping = False
                self._changed.notify_all()
                probes = self.failure is not None and not self._closed
                self._changed.wait_for(lambda: not self._engine.idle(), SECONDS_BETWEEN_PROBES if probes else None)
                self._stepping = True
            if self.failure is not None and not self._closed:
                self._start_probe()
            while not self._engine.idle():
                self._deliver(self._engine.step())

    def _deliver(self, events: list[EngineEvent]) -> None:
        now, flushes = time.perf_counter(), set()
        with self._changed:  # `submit` may not have filed its request yet.
            requests = [self._requests.get(event.request) for event in events]
        for event, request in zip(events, requests, strict=True):
            self._watch_device(event)
            # With drafts, a step may have further tokens behind the one that ended a job.
            if request is None or event.request not in self._requests:
                continue
            flushes.add(request.job.flush)
            try:
                outcome = request.take(event, now)
            except Exception as error:
                outcome = error
            if outcome is not None:
                self._end(event.request, outcome)
            elif request.job.constraint and event.token is not None:
                request.job.constraint.advance(event.token, partial(self._constrain, event.request, request))
        for flush in filter(None, flushes):
            flush()

    def _constrain(self, number: int, request: _Request, mask: bytes | Exception | None) -> None:
        if isinstance(mask, bytes):
            self._engine.allow(number, mask)
        else:
            request.verdict = mask or "stop"
            self._engine.cancel(number)

    def _end(self, number: int, outcome: Summary | Exception) -> None:
        with self._changed:
            self._engine.cancel(number)  # It knows nothing of stop strings.
            if (request := self._requests.pop(number, None)) is None:
                return
            self._numbers.pop(request.job, None)
        try:
            request.job.emit(outcome)
        except Exception:  # The other jobs go on.
            traceback.print_exc()

    def _watch_device(self, event: EngineEvent) -> None:
        """Tells a lost device from a request that failed on its own: only then does the probe fail too."""
        if event.token is not None:
            self.failure = None
        if event.request == self._probe:
            self._probe, error = None, event.error
            self.failure = None if error is None or isinstance(error, OutOfMemory) else str(error)
        elif event.end == "failed":
            self._start_probe()

    def _start_probe(self) -> None:
        if self._probe is None:
            self._probe = self._engine.add(PROBE, max_new_tokens=1)
