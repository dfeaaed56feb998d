"""Measures speculative decoding on three kinds of chat: editing code, summarising, and open questions.

    python drafting.py MODEL_DIR [--draft lookup|MODEL_DIR] [--draft-tokens 3,auto] [--device GPU] [--tokens 128]

The answers are greedy. Each setting runs beside plain decoding, prompt by prompt, on a generator that has built its
kernels. "Speed" compares their times from the first token to the last, and "same" counts the answers that are equal.

With --steps it needs no tokenizer. It then times a step for each length of draft after --context random tokens, and
what drafts cost where none is right.
"""

import argparse
import random
import statistics
from pathlib import Path

import nibble
from nibble.llm.text import Vocabulary
from nibble.runtime import Draft

CODE = """def load_scores(path):
    scores = {}
    with open(path) as lines:
        for line in lines:
            name, value = line.strip().split(",")
            scores[name] = scores.get(name, 0) + int(value)
    return scores


def print_best(scores, count):
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    for place, (name, value) in enumerate(ranked[:count], start=1):
        print(f"{place}. {name}: {value}")
"""
# A language model wrote these texts.
REPORTS = [
    "The town council met on Tuesday to discuss the old railway bridge, which has been closed since the floods in "
    "March. Engineers told the council that two of its five piers are damaged, and that a repair would cost four "
    "million euros and take eighteen months. A new bridge would cost nine million euros. Shop owners on the north "
    "bank said that they have lost a third of their customers since the closure. The council voted to repair the "
    "bridge, and to run a free ferry for pedestrians until the work is finished.",
    "Honey bees survive the winter by forming a tight cluster around their queen. The bees in the middle shiver their "
    "flight muscles to make heat, while those on the outside act as insulation, and they slowly change places. The "
    "colony eats up to twenty kilograms of stored honey before spring. Damp is a greater danger than cold, so "
    "beekeepers make sure that a hive is ventilated. They also treat the colony for mites in late summer, because "
    "weakened bees rarely live long enough to see the first flowers.",
]
PROMPTS = {
    "editing code": [
        f"{wish} Reply with the whole code.\n\n```python\n{CODE}```"
        for wish in ("Rename the variable `scores` to `totals`.", "Add type annotations to these functions.")
    ],
    "summarising": [f"Summarise this text.\n\n{report}" for report in REPORTS],
    "open chat": ["How should I plan a week of cycling with my children?", "Why do people enjoy sad music?"],
}


def seconds(answer: nibble.Generation) -> float:
    return answer.times[-1] - answer.times[0]


def warm(generator: nibble.Generator) -> nibble.Generator:
    for tokens in 3, 5, 9, 40:
        generator.generate([1] * 4, max_new_tokens=tokens, logit_bias={1: 1000})
    return generator


def measure_chats(args: argparse.Namespace, model: nibble.CompiledModel, draft: Draft) -> None:
    vocabulary, plain = Vocabulary(args.model), warm(model.create_generator())
    drafting = {
        length: warm(model.create_generator(draft=draft, draft_tokens=None if length == "auto" else int(length)))
        for length in args.draft_tokens.split(",")
    }
    print("task          draft  tokens  drafted  accepted  tokens a step  speed  same")
    for task, texts in PROMPTS.items():
        prompts = [vocabulary.encode_chat([{"role": "user", "content": text}]) for text in texts]
        rounds = [
            [
                generator.generate(prompt, max_new_tokens=args.tokens, stop_tokens=vocabulary.end_tokens)
                for generator in (plain, *drafting.values())
            ]
            for prompt in prompts
        ]
        expected, *found = zip(*rounds, strict=True)
        plain_speed = sum(len(answer.tokens) - 1 for answer in expected) / sum(map(seconds, expected))
        for length, answers in zip(drafting, found, strict=True):
            tokens = sum(len(answer.tokens) - 1 for answer in answers)
            drafted = sum(answer.drafted_tokens for answer in answers)
            accepted = sum(answer.accepted_tokens for answer in answers)
            same = sum(own.tokens == other.tokens for own, other in zip(answers, expected, strict=True))
            print(
                f"{task:13} {length:>5} {tokens:7} {drafted:8} {accepted / max(drafted, 1):9.0%} "
                f"{tokens / (tokens - accepted):14.2f} {tokens / sum(map(seconds, answers)) / plain_speed:6.2f} "
                f"{same:3}/{len(answers)}",
                flush=True,
            )


def measure_steps(args: argparse.Namespace, model: nibble.CompiledModel, draft: Draft) -> None:
    draw, size = random.Random(0), (model.output().shape or [0])[-1]
    prompt, plain = [*draw.choices(range(size), k=args.context - 4), 1, 1, 1, 1], model.create_generator()

    def compare(name: str, generator: nibble.Generator, bias: dict[int, float] | None, temperature: float = 0) -> None:
        """The first round builds the kernels."""
        rounds = [
            [
                each.generate(prompt, max_new_tokens=args.tokens + 1, logit_bias=bias, temperature=temperature)
                for each in (plain, generator)
            ]
            for _ in range(4)
        ][1:]
        if bias and any(own.tokens != other.tokens for own, other in rounds):
            raise SystemExit(f"{name}: the tokens differ")
        before, after = (sum(map(seconds, answers)) / len(rounds) for answers in zip(*rounds, strict=True))
        steps = statistics.mean(args.tokens - answer.accepted_tokens for _, answer in rounds)
        drafted = statistics.mean(answer.drafted_tokens for _, answer in rounds)
        print(
            f"{name:28} {1e3 * before / args.tokens:9.3f} {1e3 * after / steps:8.3f} {drafted:8.1f} "
            f"{args.tokens / steps:14.2f} {before / after:6.3f}",
            flush=True,
        )

    print("drafts                       plain, ms step, ms  drafted  tokens a step  speed")
    for length in 1, 3, 7, None:
        generator = model.create_generator(draft="lookup", draft_tokens=length)
        compare(f"{length or 'auto'}, all right", generator, {1: 1000})
    # A hot answer from few tokens has short matches all the time, which say nothing.
    few = dict.fromkeys(range(2, 14), 1e4)
    compare("auto, chance matches", generator, few, temperature=100)
    if isinstance(draft, nibble.CompiledModel):
        compare("auto, from the draft model", model.create_generator(draft=draft), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--draft-tokens", default="3,auto")
    parser.add_argument("--device", default="")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens of each answer")
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--context", type=int, default=512)
    args = parser.parse_args()
    core = nibble.Core()
    model = core.compile_model(args.model, args.device)
    print(core.get_device_info(model.device).name)
    draft: Draft = "lookup" if args.draft == "lookup" else core.compile_model(args.draft, args.device)
    (measure_steps if args.steps else measure_chats)(args, model, draft)


if __name__ == "__main__":
    main()
