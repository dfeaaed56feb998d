"""A log line for each request, and Prometheus's metrics. Neither has a request's text."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibble import EngineStatistics
from nibble.llm.engine import Job
from nibble.llm.log import log
from nibble.llm.replies import Reply

SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600]
POLLED = "/health", "/metrics"


@dataclass
class Account:
    """What a route knows of its request."""

    start: float = field(default_factory=time.perf_counter)
    status: int = 500
    prompt_tokens: int | None = None
    reply: Reply | None = None
    jobs: Sequence[Job] = ()


def account_of(connection: Request) -> Account:
    account: Account = connection.scope["nibble.account"]
    return account


@dataclass(eq=False)
class _EngineCollector:
    statistics: Callable[[], EngineStatistics]

    def collect(self) -> Iterator[Metric]:
        now = self.statistics()
        yield GaugeMetricFamily("nibble_requests_running", "Answers that are being computed.", now.running)
        yield GaugeMetricFamily("nibble_requests_waiting", "Answers that wait for a place.", now.waiting)
        yield GaugeMetricFamily("nibble_kv_cache_bytes", "The KV cache's memory.", now.kv_cache_bytes)
        pages = GaugeMetricFamily("nibble_kv_cache_pages", "The KV cache's pages of 32 tokens.", labels=["state"])
        for state, count in ("used", now.used_pages), ("cached", now.cached_pages), ("free", now.free_pages):
            pages.add_metric([state], count)
        yield pages
        yield CounterMetricFamily("nibble_steps", "Inferences.", now.steps)
        yield CounterMetricFamily("nibble_computed_tokens", "Rows that the steps have computed.", now.computed_tokens)
        yield CounterMetricFamily("nibble_preemptions", "Answers that gave up their pages.", now.preemptions)
        yield CounterMetricFamily("nibble_late_masks", "Rows whose grammar missed their step.", now.late_masks)
        yield CounterMetricFamily("nibble_drafted_tokens", "Draft tokens that steps have checked.", now.drafted_tokens)
        yield CounterMetricFamily("nibble_accepted_tokens", "Draft tokens that were right.", now.accepted_tokens)
        yield CounterMetricFamily("nibble_failed_drafts", "Drafts that the draft model failed at.", now.failed_drafts)


class Monitor:
    def __init__(self, statistics: Callable[[], EngineStatistics] | None, logs: bool) -> None:
        self._logs, self._registry = logs, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        if statistics:
            self._registry.register(_EngineCollector(statistics))  # type: ignore[arg-type, unused-ignore]

        def counter(name: str, what: str, *labels: str) -> Counter:
            return Counter(name, what, labels, "nibble", registry=self._registry)

        def histogram(name: str, what: str, *labels: str) -> Histogram:
            return Histogram(name, what, labels, "nibble", registry=self._registry, buckets=SECONDS)

        self._requests = counter("requests", "HTTP requests that have ended.", "route", "status")
        self._answers = counter("answers", "Choices that have ended.", "finish_reason")
        self._tokens = {
            "prompt_tokens": counter("prompt_tokens", "Tokens of prompts."),
            "cached_tokens": counter("cached_tokens", "Tokens of prompts that came from the KV cache."),
            "completion_tokens": counter("completion_tokens", "Tokens of answers."),
        }
        self._duration = histogram("request_duration_seconds", "From a request's headers to its end.", "route")
        self._first_token = histogram("time_to_first_token_seconds", "From joining the queue to the first token.")
        self._later_tokens = histogram("time_per_output_token_seconds", "An answer's mean time between tokens.")

    def metrics(self, connection: Request) -> Response:
        encode, kind = choose_encoder(connection.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": kind})

    def _answers_of(self, reply: Reply, jobs: Sequence[Job]) -> dict[str, object]:
        reasons = []
        for choice, job in zip(reply.choices, jobs, strict=True):
            has_ended = choice.summary and (
                choice.summary.reason != "cancelled" or choice.finish_reason == "tool_calls"
            )
            reasons.append(str(choice.finish_reason) if has_ended else "error" if reply.failed else "cancelled")
            self._answers.labels(reasons[-1]).inc()
            if times := job.times[:]:
                self._first_token.observe(times[0])
            if len(times) > 1:
                self._later_tokens.observe((times[-1] - times[0]) / (len(times) - 1))
        first = min((job.times[0] for job in jobs if job.times), default=None)
        return {
            "cached_tokens": sum(each.summary.reused_tokens for each in reply.choices[:: reply.n] if each.summary),
            "completion_tokens": sum(len(job.times) for job in jobs),
            "first_token": None if first is None else f"{first:.3f}s",
            "finish": ",".join(sorted(set(reasons))),
            "id": reply.id,
        }

    def record(self, scope: Scope, account: Account) -> None:
        # Clients choose the paths, so only those of routes become labels.
        route, seconds = getattr(scope.get("route"), "path", "other"), time.perf_counter() - account.start
        self._requests.labels(route, account.status).inc()
        self._duration.labels(route).observe(seconds)
        facts: dict[str, object] = {"prompt_tokens": account.prompt_tokens}
        facts |= self._answers_of(account.reply, account.jobs) if account.reply else {}
        for name, counter in self._tokens.items():
            if isinstance(count := facts.get(name), int):
                counter.inc(count)
        if self._logs and not (route in POLLED and account.status == 200):
            asked = f"{quote(scope['method'][:16])} {quote(scope['path'][:80], errors='replace')}"
            said = "".join(f" {name}={value}" for name, value in facts.items() if value is not None)
            log(f"{asked} {account.status} {seconds:.3f}s{said}")


@dataclass
class Monitored:
    """Has every request recorded when it ends."""

    app: ASGIApp
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        account = scope["nibble.account"] = Account()

        def noting_status(message: Message) -> Awaitable[None]:
            account.status = message.get("status", account.status)
            return send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            self.monitor.record(scope, account)
