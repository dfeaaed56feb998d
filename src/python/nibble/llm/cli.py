"""Generates text with an exported language model, chats with it, serves OpenAI's API, or scores a text."""

import argparse
import contextlib
import os
import re
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path

import nibble
from nibble.llm import perplexity, terminal
from nibble.llm.dialect import FORMATS, Dialect
from nibble.llm.embedder import POOLINGS, Embedder, embeds, longest_text
from nibble.llm.engine import DEFAULT_MAX_SEQUENCES, DEFAULT_PREFILL_CHUNK, Engine
from nibble.llm.folder import LANGUAGE_MODEL, locate, read_text
from nibble.llm.pictures import DEFAULT_MOST_BYTES, DEFAULT_MOST_PIXELS
from nibble.llm.settings import AdjustedSampling, Sampling, context_length, recommended_sampling, warn_of_unsupported
from nibble.llm.template import PICTURE
from nibble.llm.text import Vocabulary
from nibble.llm.tokenizer import ModelTokenizer
from nibble.llm.vision import TEXT_ONLY, Picture, PictureOptions, Vision
from nibble.runtime import Draft

INTERRUPTED = 130


def count(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise ValueError(text)
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ValueError(text)
    return int(text)


def count_or_off(text: str) -> int:
    return 0 if int(text) == -1 else count(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < 2**31:
        raise ValueError(text)
    return float(text)


def origin(text: str) -> str:
    """As a browser sends it, such as http://localhost:3000."""
    if not re.fullmatch(r"\*|null|[\w+.-]+://[^/\s*]+/?", text):
        raise ValueError(text)
    return text.lower().removesuffix("/")


class QueueLimit(argparse.Action):
    """--max-queue without --max-sequences bounds the whole load, so it takes away the latter's default."""

    def __call__(self, _: object, args: argparse.Namespace, value: object, __: object = None) -> None:
        args.max_queue, args.default_max_sequences = value, None


def add_picture_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("pictures")
    group.add_argument(
        "--image-detail", choices=["low", "high"], default="high", help="low takes few tokens; default: %(default)s"
    )
    group.add_argument(
        "--max-image-bytes",
        type=positive,
        default=DEFAULT_MOST_BYTES,
        help="of a prompt's pictures together; default: %(default)s",
    )
    group.add_argument(
        "--max-image-pixels", type=positive, default=DEFAULT_MOST_PIXELS, help="of each picture; default: %(default)s"
    )


def make_parser() -> argparse.ArgumentParser:
    loading = argparse.ArgumentParser(add_help=False)
    loading.add_argument("model", metavar="MODEL", help="a folder that optimum-cli exported, or a Hugging Face id")
    loading.add_argument(
        "-d",
        "--device",
        default="",
        help="GPU, CPU, GPU.1, ..., or a list such as GPU:6G,CPU; default: the best GPU, else the CPU",
    )
    loading.add_argument("--precision", choices=["auto", "f32"])
    loading.add_argument("--cache-dir", help="for built kernels, or 'none'; default: ~/.cache/nibble")
    loading.add_argument("--context", type=count, help="the most tokens of prompt and answer; default: the model's")
    loading.add_argument(
        "--kv-cache-tokens", type=positive, help="for all requests together; default: what the device can spare"
    )
    loading.add_argument("--kv-cache-type", metavar="TYPE", help="f32, f16, or u8 for half of f16's memory")
    loading.add_argument("--split", choices=["experts"], help="under mpirun: each rank holds a share of the experts")
    common = argparse.ArgumentParser(add_help=False, parents=[loading])
    common.add_argument(
        "--special-tokens-in-messages", action="store_true", help="let a message that spells a special token make it"
    )
    common.add_argument(
        "--draft",
        default="none",
        metavar="none|lookup|MODEL",
        help="speculative decoding, with drafts from the text so far or from a small model; default: none",
    )
    common.add_argument(
        "--draft-tokens", type=int, choices=range(1, 8), metavar="1..7", help="in each draft; default: as many as pay"
    )
    sampling = common.add_argument_group("sampling", "The defaults are those of the model's generation_config.json.")
    sampling.add_argument("--max-new-tokens", type=count, help="default: as many as the context holds")
    sampling.add_argument("--temperature", type=float, help="0 takes the most likely token")
    sampling.add_argument("--top-k", type=count_or_off, help="0 or -1 for all tokens")
    sampling.add_argument("--top-p", type=float)
    sampling.add_argument("--min-p", type=float)
    sampling.add_argument("--repetition-penalty", type=float)
    sampling.add_argument("--presence-penalty", type=float)
    sampling.add_argument("--frequency-penalty", type=float)
    sampling.add_argument("--seed", type=int, help="default: a new one for each answer")

    parser = argparse.ArgumentParser(prog="nibble-llm", description=__doc__)
    parser.add_argument("--version", action="version", version=nibble.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", parents=[common], help="answer one prompt")
    generate.add_argument("text", nargs="?", metavar="PROMPT", help="default: standard input")
    generate.add_argument("-p", "--prompt", help="the same as PROMPT")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    generate.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture before the prompt; may be repeated"
    )
    chat = commands.add_parser("chat", parents=[common], help="hold a conversation")
    for command in generate, chat:
        command.add_argument("--system", help="the system message")
    serve = commands.add_parser("serve", parents=[common], help="serve OpenAI's API")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=count, default=8000, help="default: %(default)s")
    serve.add_argument("--api-key", default=os.environ.get("NIBBLE_API_KEY"), help="default: $NIBBLE_API_KEY, or none")
    serve.add_argument(
        "--max-sequences", type=positive, help=f"requests that run at once; default: {DEFAULT_MAX_SEQUENCES}"
    )
    serve.set_defaults(default_max_sequences=DEFAULT_MAX_SEQUENCES)
    serve.add_argument(
        "--max-queue",
        type=count,
        default=32,
        action=QueueLimit,
        help="requests that may wait beyond those; default: %(default)s. "
        "Given without --max-sequences, the server takes this many requests and one more",
    )
    serve.add_argument(
        "--prefill-chunk",
        type=positive,
        default=DEFAULT_PREFILL_CHUNK,
        help="the most tokens in one step, which other answers wait for; default: %(default)s",
    )
    serve.add_argument("--max-request-bytes", type=count, default=1 << 20, help="default: %(default)s")
    serve.add_argument(
        "--request-timeout", type=seconds, default=20, help="seconds for a request to arrive; default: %(default)s"
    )
    serve.add_argument(
        "--shutdown-timeout", type=seconds, default=5, help="seconds for answers after SIGTERM; default: %(default)s"
    )
    serve.add_argument(
        "--reasoning-content", action="store_true", help="move a chat's reasoning from content to reasoning_content"
    )
    serve.add_argument(
        "--tool-format", choices=FORMATS, help="how the model calls tools; default: as its template shows"
    )
    serve.add_argument(
        "--pooling", choices=list(POOLINGS), help="for embeddings; default: as the export says, else a guess"
    )
    serve.add_argument(
        "--cors-origin",
        action="append",
        default=[],
        type=origin,
        metavar="ORIGIN",
        help="let pages from there call the server, or with * any page; may be repeated",
    )
    serve.add_argument("--no-request-log", action="store_true", help="write no line for each request")
    for command in generate, serve:
        add_picture_options(command)
    score = commands.add_parser(
        "perplexity",
        parents=[loading],
        help="measure how well the model predicts a text",
        description=f"It scores windows of --context tokens, by default at most {perplexity.DEFAULT_WINDOW}.",
    )
    score.add_argument("text_file", metavar="TEXT_FILE", help="in UTF-8")
    score.add_argument(
        "--prefill-chunk",
        type=positive,
        default=DEFAULT_PREFILL_CHUNK,
        help="the tokens in one step, of which 1 takes the kernels that decode; default: %(default)s",
    )
    return parser


def check_server_options(args: argparse.Namespace) -> None:
    """Refuses, before the model loads, what would leave a healthy server that answers nobody."""
    if args.max_request_bytes < len('{"prompt":"a"}'):
        raise nibble.Error(f"no request fits in --max-request-bytes {args.max_request_bytes}")
    if args.request_timeout == 0:
        raise nibble.Error("no request arrives within --request-timeout 0")
    if args.api_key and not (args.api_key.isprintable() and args.api_key == args.api_key.rstrip()):
        raise nibble.Error("no header can carry the API key: it ends in a space, or has a line break or the like")


def warn_of_template(vocabulary: Vocabulary, tool_format: str | None) -> None:
    try:
        dialect = Dialect(vocabulary, tool_format)
        problem = None if vocabulary.template else "the model has no chat template"
    except nibble.Error as error:
        problem = str(error)
    if problem:
        print(f"nibble-llm: only /v1/completions will answer, since {problem}", file=sys.stderr)
    elif dialect.reads_tools and dialect.format == "other":
        cause = f"the chat template has tools in none of the formats {', '.join(FORMATS)}"
        print(f"nibble-llm: with tool_choice auto, calls may come back as content, since {cause}", file=sys.stderr)


def model_options(args: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(args, name) for name in ("precision", "cache_dir", "kv_cache_tokens", "kv_cache_type")}


def load_model(args: argparse.Namespace, folder: Path) -> nibble.CompiledModel:
    return nibble.Core().compile_model(folder, args.device, model_options(args), progress=terminal.ProgressBars())


def load_main_model(args: argparse.Namespace, folder: Path) -> nibble.CompiledModel:
    if not args.split:
        return load_model(args, folder)
    model = nibble.Ranks().split_experts(folder, args.device, **model_options(args), progress=terminal.ProgressBars())
    assert model is not None, "only rank 0 comes here"
    for number, rank in enumerate(nibble.Ranks.describe(model)):
        memory = f"{rank.expert_bytes / 1e6:.1f} MB of experts, {rank.weight_bytes / 1e6:.1f} MB of weights in all"
        print(f"Rank {number} on {rank.device} of {rank.host}: {memory}", file=sys.stderr)
    return model


def serve_experts(args: argparse.Namespace, folder: Path) -> int:
    """All that a rank other than 0 does."""
    try:
        nibble.Ranks().split_experts(folder, args.device, **model_options(args))
    except nibble.Error:  # Rank 0 has the same one, and prints it.
        return 1
    return 0


def load_vision(args: argparse.Namespace, folder: Path, vocabulary: Vocabulary, context: int) -> Vision:
    options = PictureOptions(args.max_image_bytes, args.max_image_pixels, args.image_detail)
    return Vision(folder, vocabulary, context, partial(load_model, args), options)


def vision_for_server(args: argparse.Namespace, folder: Path, vocabulary: Vocabulary, context: int) -> Vision | str:
    """Text is served without it."""
    try:
        return load_vision(args, folder, vocabulary, context)
    except nibble.Error as error:
        if (folder / LANGUAGE_MODEL).exists():
            print(f"nibble-llm: pictures will be refused: {error}", file=sys.stderr)
        return str(error)


def read_pictures(args: argparse.Namespace) -> list[Picture]:
    if args.image and args.raw:
        raise nibble.Error("--image needs the chat template, which --raw leaves out")
    pictures, room = [], args.max_image_bytes
    for name in args.image:
        try:
            with Path(name).expanduser().open("rb") as file:
                pictures.append(Picture(name, file.read(room + 1)))
        except OSError as error:
            raise nibble.Error(f"cannot read {name}: {error.strerror}") from error
        if (room := room - len(pictures[-1].data)) < 0:
            raise nibble.Error(
                f"with {name} the pictures have more than {args.max_image_bytes} bytes (--max-image-bytes)"
            )
    return pictures


def read_prompt(
    args: argparse.Namespace, folder: Path, vocabulary: Vocabulary, context: int
) -> tuple[list[int], list[nibble.PromptEmbeddings]]:
    pictures = read_pictures(args)
    try:
        vision = load_vision(args, folder, vocabulary, context) if pictures else None
    except nibble.Error as error:
        raise nibble.Error(f"cannot use --image: {error}") from error
    text = next((given for given in (args.prompt, args.text) if given is not None), None)
    text = sys.stdin.read() if text is None else text
    if args.raw or (vocabulary.template is None and not args.system and not pictures):
        return vocabulary.encode(text), []
    prompt = vocabulary.encode_chat(
        [*system_messages(args), {"role": "user", "content": PICTURE * len(pictures) + text}]
    )
    if vision is None:
        return prompt, []
    vision.progress = terminal.ProgressBars()
    return vision.show(prompt, pictures)


def system_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def load_draft(args: argparse.Namespace, vocabulary: Vocabulary) -> Draft:
    if args.draft in ("none", "lookup"):
        return "lookup" if args.draft == "lookup" else "none"
    folder = locate(args.draft)
    if (path := folder / "tokenizer.json").exists():
        own, other = vocabulary.tokenizer.library, ModelTokenizer(path).library
        # Models of one family differ in a few special tokens.
        pairs = [(own.id_to_token(token), other.id_to_token(token)) for token in range(0, 1 << 18, 16)]
        agreeing = [one == another for one, another in pairs if one is not None and another is not None]
        if sum(agreeing) < 0.9 * len(agreeing):
            raise nibble.Error(f"the draft model {args.draft} has another tokenizer than {args.model}")
    return load_model(args, folder)


def make_engine(args: argparse.Namespace, model: nibble.CompiledModel, vocabulary: Vocabulary, context: int) -> Engine:
    make = partial(
        Engine, model, vocabulary, context, draft=load_draft(args, vocabulary), draft_tokens=args.draft_tokens
    )
    if args.command != "serve":
        return make()
    sequences = args.max_sequences or args.default_max_sequences
    return make(args.max_queue, max_sequences=sequences, prefill_chunk=args.prefill_chunk)


def run_server(
    args: argparse.Namespace,
    folder: Path,
    engine: Engine | Embedder,
    sampling: Sampling,
    vision: Vision | str = TEXT_ONLY,
) -> int:
    from nibble.llm.server import Settings, serve

    settings = Settings(
        folder.resolve().name if os.path.exists(args.model) else args.model,
        sampling,
        args.api_key,
        args.max_request_bytes,
        args.request_timeout,
        args.shutdown_timeout,
        reasoning_content=args.reasoning_content,
        tool_format=args.tool_format,
        cors_origins=args.cors_origin,
        log_requests=not args.no_request_log,
        max_embedding_requests=args.max_queue + (args.max_sequences or args.default_max_sequences or 1),
        vision=vision,
    )
    serve(engine, settings, args.host, args.port)
    return 0


def run_perplexity(args: argparse.Namespace, folder: Path) -> int:
    if (length := args.context or min(context_length(folder), perplexity.DEFAULT_WINDOW)) < 2:
        raise nibble.Error(f"a context length of {length} leaves no token to predict")
    windows = perplexity.cut_into_windows(Vocabulary(folder), read_text(Path(args.text_file).expanduser()), length)
    model = load_main_model(args, folder)
    result = perplexity.measure(model, windows, args.prefill_chunk, terminal.ProgressBars())
    print(f"{result.value:.4f}")
    device = nibble.Core().get_device_info(model.device).name
    each = f"{result.loss:.5f} nats a token"
    print(f"[{each} over {result.tokens} tokens, in windows of {length}, on {device}]", file=sys.stderr)
    return 0


def run(args: argparse.Namespace) -> int:
    folder, serves = locate(args.model), args.command == "serve"
    if args.split and nibble.Ranks().rank > 0:
        return serve_experts(args, folder)
    if args.command == "perplexity":
        return run_perplexity(args, folder)
    vocabulary = Vocabulary(folder, args.special_tokens_in_messages)
    flags = {field.name: getattr(args, field.name, None) for field in fields(AdjustedSampling)}
    sampling = recommended_sampling(folder).but(**flags)
    sampling.check()
    warn_of_unsupported(folder, sampling.temperature > 0 or serves)
    if (context := args.context or context_length(folder)) < 2:
        raise nibble.Error(f"a context length of {context} leaves no room for a prompt and an answer")
    if serves:
        check_server_options(args)
    # The vision model has left the device again when the language model comes.
    prompt, embeddings = read_prompt(args, folder, vocabulary, context) if args.command == "generate" else ([], [])
    model = load_main_model(args, folder)
    if serves and embeds(model):
        embedder = Embedder(model, folder, vocabulary, args.context or longest_text(folder, context), args.pooling)
        print(f"nibble-llm: embeddings use {embedder.pooling} pooling, {embedder.why}", file=sys.stderr)
        return run_server(args, folder, embedder, sampling)
    if serves:
        warn_of_template(vocabulary, args.tool_format)
    vision = vision_for_server(args, folder, vocabulary, context) if serves else TEXT_ONLY
    engine = make_engine(args, model, vocabulary, context)
    if engine.recomputes or (engine.takes_turns and serves):
        print(f"nibble-llm: {engine.batching}", file=sys.stderr)
    with contextlib.closing(engine):
        if serves:
            return run_server(args, folder, engine, sampling, vision)
        if args.command == "chat":
            terminal.chat(engine, system_messages(args), sampling)
            return 0
        return INTERRUPTED if terminal.answer(engine, prompt, sampling, embeddings)[1].reason == "cancelled" else 0


def main() -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args()
    # Before Python 3.12, argparse misses an optional PROMPT that follows an option.
    if args.command == "generate" and args.text is None and len(rest) == 1 and not rest[0].startswith("-"):
        args.text = rest.pop()
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    terminal.read_input_as_saved()
    try:
        return run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except UnicodeDecodeError as error:
        print(f"nibble-llm: standard input is not {error.encoding.upper()} text: {error}", file=sys.stderr)
        return 1
    except (nibble.Error, UnicodeError) as error:
        print(f"nibble-llm: {error}", file=sys.stderr)
        return 1
