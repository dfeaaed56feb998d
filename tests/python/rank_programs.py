"""What test_ranks.py runs on every rank: python rank_programs.py PROGRAM ARGUMENT..."""

import sys

import numpy as np

import nibble


def refusal(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except nibble.Error as error:
        return str(error)
    raise AssertionError("it was not refused")


def expert_output(rows, experts):
    """Wider than its input, and exact in f32."""
    return np.concatenate([np.roll(rows, 1, -1), rows + experts[..., None]], -1).astype(np.float32)


def exchange(ranks):
    kernels, rank = nibble.Kernels(), ranks.rank
    cases = [
        (2, "f32", 5, [3, 0, 4]),
        (7, "bf16", 12, [0, 9, 1]),
        (256, "f16", 7, [0, 0, 0]),
        (256, "f16", 7, [70] * 3),
    ]
    for experts, element_type, width, tokens in cases:
        random = np.random.default_rng([experts, rank])
        own = nibble.ExpertExchange(kernels, experts)
        first, end = own.first_expert(rank), own.first_expert(rank + 1)
        assert (first, end) == (experts * rank // 3, experts * (rank + 1) // 3)
        rows = random.integers(-99, 99, (tokens[rank], width)).astype(np.float32)
        chosen = random.integers(0, experts, (tokens[rank], 8), dtype=np.int32)
        chosen[random.random(chosen.shape) < 0.3] = -1
        chosen[:1] = -1
        weights = np.where(chosen < 0, np.nan, random.random(chosen.shape)).astype(np.float32)
        arrived = own.dispatch(kernels.upload(rows, element_type), kernels.upload(chosen))
        # Another may be under way before the combine.
        own.dispatch(kernels.upload(-rows, element_type), kernels.upload(chosen[::-1]))
        assert arrived.rows.element_type == element_type
        results = expert_output(kernels.download(arrived.rows), np.repeat(np.arange(first, end), arrived.counts))
        results = np.resize(results.T, (24, len(results))).T
        sums = kernels.download(own.combine(arrived, kernels.upload(results), kernels.upload(weights)))

        by_slot = expert_output(np.repeat(rows[:, None], 8, 1), chosen)[..., np.arange(24) % (2 * width)]
        expected = np.einsum("tk,tkw->tw", np.nan_to_num(weights).astype(np.float64), by_slot)
        assert np.linalg.norm(sums - expected) <= 2e-7 * np.linalg.norm(expected)
        on_one_device = kernels.combine(*map(kernels.upload, (by_slot, weights, chosen)))
        np.testing.assert_array_equal(sums, kernels.download(on_one_device))

    # One rank's mistake is every rank's error, and the next call works.
    x, slots, scales = kernels.upload(rows), kernels.upload(chosen), kernels.upload(weights)
    wrong = kernels.upload(np.full_like(chosen, 256))
    assert "rank 1: token 0 has expert 256" in refusal(own.dispatch, x, wrong if rank == 1 else slots)
    assert "rank 0 has rows of 7 f32, and rank 2 has rows of 7 f16" in refusal(
        own.dispatch, kernels.upload(rows, "f16") if rank == 2 else x, slots
    )
    assert refusal(own.dispatch, x, scales).startswith("the experts must be i32 [70, k]")
    assert "rank 0 has 4 experts, and rank 1 has 5" in refusal(nibble.ExpertExchange, kernels, 4 + rank)
    later = own.dispatch(x, slots)
    assert "rank 2: the dispatch brought" in refusal(own.combine, later, x if rank == 2 else later.rows, scales)
    assert "rank 0 has the combine of dispatch 9, and rank 1 has the combine of dispatch 7" in refusal(
        own.combine, arrived if rank == 1 else later, arrived.rows if rank == 1 else later.rows, scales
    )
    assert "rank 0 has a dispatch, and rank 1 has the combine" in (
        refusal(own.dispatch, x, slots) if rank == 0 else refusal(own.combine, later, later.rows, scales)
    )
    print("checked", flush=True)
    if rank < 2:
        own.dispatch(x, slots)


def answers(model):
    """Of requests with all kinds of options, which run at once."""
    every_third = np.packbits(np.arange(1024) % 3 == 0, bitorder="little").tobytes()
    engine = model.create_engine(step_rows=4)
    requests = [
        engine.add([1, 2, 3], max_new_tokens=6),
        engine.add([9] * 7, max_new_tokens=5, temperature=0.9, seed=2**63 + 1, logit_bias={9: -np.inf}),
        engine.add([5, 6], max_new_tokens=9, allowed=every_third),
        engine.add([7], max_new_tokens=4),
        engine.add([8, 1], max_new_tokens=1000),
    ]
    tokens, ends = {request: [] for request in requests}, {}
    while not engine.idle():
        for event in engine.step():
            assert event.error is None and event.request not in ends
            tokens[event.request] += [event.token] if event.token is not None else []
            if event.end:
                ends[event.request] = event.end
            elif event.request == requests[2]:
                engine.allow(event.request, every_third)
            elif event.request == requests[4] and len(tokens[event.request]) == 3:
                engine.cancel(event.request)
    statistics = engine.statistics()
    assert (statistics.running, statistics.waiting, statistics.used_pages) == (0, 0, 0)
    tokens[requests[4]] = tokens[requests[4]][:3]
    return [(tokens[request], ends[request]) for request in requests]


def engine(ranks, folder, dense_folder):
    rank = ranks.rank
    assert "rank 0 has --precision f32, and rank 2 has --precision auto" in refusal(
        ranks.split_experts, folder, precision="auto" if rank == 2 else "f32"
    )
    assert "the ranks disagree: rank 0 has a .xml file of" in refusal(
        ranks.split_experts, dense_folder if rank == 1 else folder
    )
    assert refusal(ranks.split_experts, folder + "-not" * rank).startswith("rank 1: ")
    assert refusal(ranks.split_experts, dense_folder) == "the model has no mixture of experts to split"
    model = ranks.split_experts(folder, precision="f32")
    if model is None:
        return
    expected = answers(nibble.Core().compile_model(folder, precision="f32"))
    assert [end for _, end in expected] == [*["length"] * 4, "cancelled"]
    assert answers(model) == expected
    assert answers(model) == expected
    assert [info.requests for info in ranks.describe(model)] == [4, 4, 2]
    assert "outside the model's vocabulary" in refusal(model.create_engine().add, [1000])
    assert "are serving a split model" in refusal(ranks.split_experts, folder)
    print("checked")
    # The exit must dismiss the others although the model lives.
    globals()["kept"] = model


if __name__ == "__main__":
    {"exchange": exchange, "engine": engine}[sys.argv[1]](nibble.Ranks(), *sys.argv[2:])
