import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

ENDLESS = {"prompt": [1], "temperature": 1, "top_k": 2, "seed": 0}


@pytest.fixture(scope="module")
def port(language_model):
    options = ["--port", "0", "--api-key", "secret", "--max-queue", "16", "--max-request-bytes", "200000"]
    with subprocess.Popen(
        [sys.executable, "-m", "nibble.llm", "serve", language_model, *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(line for line in server.stderr if "Serving" in line)
            yield int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.fixture
def client(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0) as client:
        yield client


def send(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Authorization": "Bearer secret", "Content-Type": "application/json"} if body else {}
    connection.request("POST" if body else "GET", path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def wait_for_load(port, requests):
    for _ in range(1200):
        with contextlib.closing(send(port, "/health")) as connection:
            if json.load(connection.getresponse())["requests"] == requests:
                return
        time.sleep(0.025)
    pytest.fail(f"the server never had {requests} requests")


def ask(client, number, **options):
    messages = [{"role": "user", "content": [{"type": "text", "text": f"Question {number} é"}]}]
    return client.chat.completions.create(model="tiny", messages=messages, max_tokens=12, **options)


def test_sixteen_clients_at_once_get_their_own_answers(client):
    def streamed(number):
        chunks = list(ask(client, number, stream=True, stream_options={"include_usage": True}))
        assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "length")
        assert chunks[-1].usage.completion_tokens == 12
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(streamed, range(16)))
    assert answers == [ask(client, number).choices[0].message.content for number in range(16)]
    assert len(set(answers)) > 1


def test_completions_and_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    whole = client.completions.create(model="tiny", prompt="Hi", max_tokens=8)
    text = whole.choices[0].text
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (2, 10)
    chunks = client.completions.create(model="tiny", prompt=[list(b"Hi")], max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    stopped = client.completions.create(model="tiny", prompt="Hi", max_tokens=8, stop=text[7:12]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[7:12])], "stop")


def test_refusals_name_the_cause(client, port):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="guess").models.list()
    with pytest.raises(openai.BadRequestError, match=r"40000 tokens .* context length is 30000"):
        client.completions.create(model="tiny", prompt="a" * 40000, stream=True)
    for body, status, cause in [
        ("{", 400, "JSON"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1000]}, 400, "outside"),
        ({"prompt": "\ud800"}, 400, "nicode"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a" * 200000}, 413, "200000 bytes"),
        (iter([b" " * 70000] * 3), 413, "200000 bytes"),
    ]:
        with contextlib.closing(send(port, "/v1/completions", body)) as connection:
            response = connection.getresponse()
            message = json.load(response)["error"]["message"]
        assert (response.status, cause in message) == (status, True), message


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_slot(client, port):
    connections = []
    for number in range(17):
        connections.append(send(port, "/v1/completions", ENDLESS | {"stream": number % 2 == 1}))
        wait_for_load(port, number + 1)
    with pytest.raises(openai.InternalServerError, match="queue is full"):
        ask(client, 0)
    while connections:
        connections.pop().close()
        wait_for_load(port, len(connections))
    assert ask(client, 0).usage.completion_tokens == 12
