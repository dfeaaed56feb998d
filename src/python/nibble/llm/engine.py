"""Answers prompts one after another, on a thread of its own, so that its callers stay free to stop them."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nibble import CompiledModel, Core, Error
from nibble.llm.answer import Answer, TextOptions
from nibble.llm.settings import DEFAULT_CONTEXT, Sampling, context_length, recommended_sampling
from nibble.llm.text import Vocabulary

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

SECONDS_BETWEEN_PROBES = 1


class QueueFull(Error):
    """Too many prompts are waiting."""


class PromptTooLong(Error):
    """The prompt leaves no room in the model's context."""


@dataclass(frozen=True)
class Summary:
    reason: Literal["stop", "length", "cancelled"]
    prompt_tokens: int
    reused_tokens: int = 0
    times: Sequence[float] = ()
    """When each token arrived, in seconds."""


Event = str | Summary | Exception


@dataclass(eq=False)
class Job:
    prompt: list[int]
    sampling: Sampling
    stops: Sequence[str]
    emit: Callable[[Event], object]
    """Gets pieces of text, and last a Summary or an exception. It may be called on any thread."""
    cancelled: bool = False
    answering: bool = False
    text_options: TextOptions = field(default_factory=TextOptions)


class Engine:
    def __init__(self, model: CompiledModel, vocabulary: Vocabulary, context: int, queue_limit: int = 0) -> None:
        """Beside the prompt that is being answered, up to `queue_limit` may wait."""
        self.vocabulary, self.context = vocabulary, context
        self.device = Core().get_device_info(model.device).name
        self._queue_limit = queue_limit
        self._vocabulary_size = (model.output().shape or [0])[-1]
        self._generator = model.create_generator()
        # Builds the kernels of one token now, so that no answer stalls after its first word.
        self._generator.generate([0], max_new_tokens=2)
        self.failure: str | None = None
        """Why the device cannot generate at all, while that is so."""
        self._closed = False
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def load(self) -> int:
        """The jobs that are running or waiting."""
        return len(self._jobs)

    def submit(self, job: Job) -> None:
        if not job.prompt or not 0 <= min(job.prompt) <= max(job.prompt) < self._vocabulary_size:
            raise Error(f"the prompt is empty, or has a token outside the model's {self._vocabulary_size}")
        if len(job.prompt) >= self.context:
            raise PromptTooLong(
                f"the prompt has {len(job.prompt)} tokens and is too long: "
                f"the model's context length is {self.context}, the answer included"
            )
        with self._changed:
            if len(self._jobs) > self._queue_limit:
                raise QueueFull(f"the queue is full: {self._queue_limit} requests are waiting")
            self._jobs.append(job)
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in self._jobs and job is not self._jobs[0]:
                self._jobs.remove(job)
                job.emit(Summary("cancelled", len(job.prompt)))
            elif job in self._jobs and not job.answering:
                # This empties the KV cache, so once tokens flow the next one ends the job instead.
                self._generator.cancel()

    def close(self) -> None:
        """Cancels every job, and waits until the device is idle."""
        with self._changed:
            self._closed = True
            for job in reversed(list(self._jobs)):
                self.cancel(job)
            self._changed.wait_for(lambda: not self._jobs)

    def _serve(self) -> None:
        while True:
            with self._changed:
                probes = self.failure is not None and not self._closed
                self._changed.wait_for(lambda: self._jobs, SECONDS_BETWEEN_PROBES if probes else None)
                job = self._jobs[0] if self._jobs else None
            if job is None:
                self._probe()
                continue
            stopped = Summary("cancelled", len(job.prompt))
            outcome: Event
            try:
                outcome = stopped if job.cancelled else self._answer(job)
            except Exception as error:
                outcome = stopped if job.cancelled else error
            if isinstance(outcome, Exception):
                job.answering = True  # So that cancelling the job leaves the probe alone.
                self._probe()
            with self._changed:
                self._jobs.popleft()
                job.emit(outcome)
                self._changed.notify_all()

    def _probe(self) -> None:
        """Tells a lost device from a prompt that failed on its own, such as by needing too much memory."""
        try:
            self._generator.generate([0], max_new_tokens=1)
            self.failure = None
        except Exception as error:
            self.failure = str(error)

    def _answer(self, job: Job) -> Summary:
        answer = Answer(self.vocabulary, job.prompt, job.stops, job.text_options)

        def on_token(token: int) -> bool:
            job.answering, self.failure = True, None
            if text := answer.push(token):
                job.emit(text)
            return not (job.cancelled or answer.stopped)

        options = answer.generation_options(job.sampling, self.context)
        generation = self._generator.generate(job.prompt, on_token=on_token, **options)
        if rest := answer.finish():
            job.emit(rest)
        reason: Literal["stop", "length", "cancelled"]
        reason = "stop" if answer.stopped else "cancelled" if job.cancelled else "length"
        return Summary(reason, len(job.prompt), generation.reused_tokens, generation.times)
