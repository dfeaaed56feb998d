#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

using M = LanguageModel;

/// The greedy tokens, each from one inference over the whole text.
Integers from_whole_texts(const CompiledModel& model, Integers text, std::int64_t count) {
  const auto prompt = std::ssize(text);
  InferRequest request = model.create_infer_request();
  while (std::ssize(text) < prompt + count) {
    request.reset_state();
    const Floats logits = step(request, integers({1, std::ssize(text)}, text), 0).to_floats();
    const auto last = std::span(logits).last(logits.size() / text.size());
    text.push_back(std::ranges::max_element(last) - last.begin());
  }
  return {text.begin() + prompt, text.end()};
}

/// A long prompt in chunks, then a shorter start of it, then an answer that passes 64 tokens. Returns how many tokens a
/// prompt reuses that goes on from there.
std::int64_t expect_tokens_of_whole_texts(const fs::path& path, const Options& options) {
  const CompiledModel model = Core().compile_model(path, "", options);
  const Integers text = bench::random_tokens(model, 94);
  Generator generator(model);
  for (const auto& [length, count] : {std::pair{94, 6}, {44, 6}, {60, 12}}) {
    const Integers prompt(text.begin(), text.begin() + length);
    GenerationOptions chunked{count};
    chunked.prefill_chunk = 32;
    EXPECT_EQ(generator.generate(prompt, chunked).tokens, from_whole_texts(model, prompt, count)) << length;
  }
  Integers longer = generator.context();
  longer.push_back(1);
  const Generation further = generator.generate(longer, {2});
  EXPECT_EQ(further.tokens, from_whole_texts(model, longer, 2));
  return further.reused_tokens;
}

Port longest(M& m) { return m.op("Add", {m.reduce("ReduceMax", m.positions, {0, 1}, false), m.integer(1)}); }

Port frequencies(M& m) { return m.ir.constant(floats({8}, {1, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02})); }

Port long_rope(M& m, Port length) {
  const Port factors =
      m.op("Select", {m.op("Greater", {length, m.integer(64)}), m.ir.constant(floats({8}, {2, 3, 4, 5, 6, 7, 8, 9})),
                      m.ir.constant(filled({8}, 1))});
  return m.layer(m.embedded, m.additive(m.all_of({m.causal(), m.present})), m.op("Divide", {frequencies(m), factors}));
}

Port mean_of_step(M& m, Port x) { return m.ir.named(m.reduce("ReduceMean", x, {1}), "culprit"); }

Port running_sum(M& m, Port x) { return m.ir.named(m.op("CumSum", {x, m.integer(1)}), "culprit"); }

/// A causal convolution over three tokens, of which a variable keeps the last two.
Port convolved(M& m, Port x) {
  const auto swapped = [&](Port rows) { return m.op("Transpose", {rows, m.ir.integers({0, 2, 1})}); };
  const Port all = m.concat({m.read("window", {M::width, 2}), swapped(x)}, 2);
  m.assign("window", m.slice(all, m.integer(-2), m.integer(1 << 30), 2));
  return swapped(m.op("Convolution", {all, m.ir.constant(Random(2).tensor(f32, {M::width, M::width, 3}, -0.3, 0.3))}));
}

/// Attention as products and a softmax.
Port spelled_out(M& m, Port mask) {
  const Port scores = m.op("MatMul", {m.unsqueeze(m.project(m.embedded), {1}), m.append("key", m.project(m.embedded))},
                           {{"transpose_b", "true"}});
  const Port weights = m.ir.named(m.op("SoftMax", {m.op("Add", {scores, mask})}, {{"axis", "-1"}}), "culprit");
  // The factor keeps it from being fused.
  const Port halved = m.op("Multiply", {weights, m.ir.scalar(0.5)});
  return m.op("Squeeze", {m.op("MatMul", {halved, m.append("value", m.project(m.embedded))}), m.ir.integers({1})});
}

/// A recurrent layer, which is a loop over the tokens. It starts from a variable, or from zeros in every step.
Port recurrent(M& m, bool keeps_state) {
  Port first = m.read("hidden", {1, M::width});
  if (!keeps_state) first = m.op("Broadcast", {m.ir.scalar(0), m.op("ShapeOf", {first})});
  const auto weights = [&](const Shape& shape) { return m.ir.constant(Random(4).tensor(f32, shape, -0.3, 0.3)); };
  const Port all = m.ir.op("RNNSequence",
                           {m.embedded, first, m.op("Broadcast", {m.tokens, m.shape({m.batch})}),
                            weights({1, M::width, M::width}), weights({1, M::width, M::width}), weights({1, M::width})},
                           {{"hidden_size", std::to_string(M::width)}, {"direction", "forward"}}, 2);
  m.assign("hidden", m.ir.named(all, "culprit").next());
  return m.op("Squeeze", {all, m.ir.integers({1})});
}

/// One expert as exporters of 2025 spell it: NonZero finds its rows, and its results are added back to them.
Port expert_of_found_rows(M& m, bool adds_count) {
  const Port rows = m.op("Reshape", {m.embedded, m.ir.integers({-1, M::width})});
  const Port found = m.op("NonZero", {m.op("Greater", {m.project(rows, 2), m.ir.scalar(0)})}, {{"output_type", "i64"}});
  const Port numbers = m.op("Gather", {found, m.integer(0), m.integer(0)});
  Port results = m.project(m.op("Gather", {rows, numbers, m.integer(0)}));
  if (adds_count) results = m.op("Add", {results, m.real(m.size(numbers, 0))});
  const Port places = m.op("Broadcast", {m.unsqueeze(numbers, {1}), m.op("ShapeOf", {results})});
  const Port sums = m.op("ScatterElementsUpdate", {rows, places, results, m.integer(0)},
                         {{"reduction", "sum"}, {"use_init_val", "true"}});
  return m.op("Reshape", {m.ir.named(sums, "culprit"), m.op("ShapeOf", {m.embedded})});
}

enum class Cuts : std::uint8_t { anywhere, by_regime, never };

struct Case {
  std::string name;
  Cuts cuts;
  /// A part of the reason; empty if it can share.
  std::string cannot_share;
  ModelBody body;
  /// Generating takes kernels to build, so only some cases do.
  bool generates = false;
  bool takes_positions = true;
};

void PrintTo(const Case& one, std::ostream* out) { *out << one.name; }

const std::vector<Case> cases{
    {"plain", Cuts::anywhere, "", [](M& m) { return m.layer(m.embedded); }},
    {"long_rope", Cuts::by_regime, "", [](M& m) { return long_rope(m, longest(m)); }, true},
    {"long_rope_by_mask_length", Cuts::by_regime, "KV cache's length",
     [](M& m) { return long_rope(m, m.size(m.attention_mask, 1)); }, true},
    {"long_rope_by_mask_sum", Cuts::by_regime, "attention_mask",
     [](M& m) {
       return long_rope(m, m.reduce("ReduceSum", m.attention_mask, {0, 1}, false));
     }},
    {"long_rope_by_cache_length", Cuts::by_regime, "KV cache's length", [](M& m) { return long_rope(m, m.total); }},
    {"long_rope_by_last_position", Cuts::by_regime, "",
     [](M& m) {
       return long_rope(
           m, m.op("Add",
                   {m.op("Gather", {m.op("Reshape", {m.positions, m.ir.integers({-1})}), m.integer(-1), m.integer(0)}),
                    m.integer(1)}));
     }},
    {"dynamic_ntk", Cuts::by_regime, "",
     [](M& m) {
       const Port stretch = m.op("Divide", {m.op("Maximum", {m.real(longest(m)), m.ir.scalar(64)}), m.ir.scalar(64)});
       return m.layer(m.embedded, m.additive(m.causal()),
                      m.op("Divide", {frequencies(m), m.op("Power", {stretch, m.ir.scalar(3)})}));
     },
     true},
    {"positions_from_cache", Cuts::anywhere, "",
     [](M& m) { return m.layer(m.embedded, m.additive(m.causal()), frequencies(m)); }, false, false},
    {"uneven_split", Cuts::anywhere, "",
     [](M& m) {
       const Port parts = m.ir.op(
           "VariadicSplit", {m.project(m.embedded, M::width + 5), m.integer(2), m.ir.integers({3, -1, 2})}, {}, 3);
       return m.op("Add", {m.embedded, m.attend(parts.next(), parts.next(), parts.next(), m.additive(m.causal()))});
     }},
    {"rotation_table_sliced_to_the_text", Cuts::anywhere, "KV cache's length",
     [](M& m) {
       const Port table = m.slice(m.ir.constant(Random(3).tensor(f32, {128, M::width})), m.integer(0), m.total, 0);
       return m.layer(m.op("Add", {m.embedded, m.op("Gather", {table, m.positions, m.integer(0)})}));
     }},
    {"sliced_table_read_by_fused_attention", Cuts::anywhere, "KV cache's length",
     [](M& m) {
       const Port table = m.slice(m.ir.constant(Random(3).tensor(f32, {128, M::width})), m.integer(0), m.total, 0);
       const Port rows = m.op("Gather", {table, m.positions, m.integer(0)});
       return m.attend(m.embedded, rows, rows, m.additive(m.causal()));
     }},
    {"positions_counted_in_the_mask", Cuts::anywhere, "attention_mask",
     [](M& m) {
       const Port counts = m.slice(m.op("CumSum", {m.attention_mask, m.integer(1)}), m.past, m.total, 1);
       return m.layer(m.op("Add", {m.embedded, m.op("Sin", {m.real(m.unsqueeze(counts, {2}))})}));
     }},
    {"blocks_of_keys", Cuts::anywhere, "cached_attention 'attention'",
     [](M& m) {
       const auto block = [&](Port position) { return m.op("Divide", {position, m.integer(8)}); };
       const Port near = m.op("Less", {m.op("Subtract", {block(m.query), block(m.key)}), m.integer(3)});
       return m.layer(m.embedded, m.additive(m.all_of({m.causal(), near, m.present})));
     },
     true},
    {"attention_spelled_out", Cuts::anywhere, "keeps state",
     [](M& m) { return spelled_out(m, m.additive(m.causal())); }},
    {"attention_with_a_sink", Cuts::anywhere, "",
     [](M& m) {
       const Port heads = m.op("ScaledDotProductAttention", {m.unsqueeze(m.embedded, {1}), m.append("key", m.embedded),
                                                             m.append("value", m.embedded), m.additive(m.causal()),
                                                             m.ir.scalar(0.25), m.ir.scalar(1, f32, 4)});
       return m.op("Squeeze", {heads, m.ir.integers({1})});
     }},
    {"convolution_with_state", Cuts::anywhere, "keeps state", [](M& m) { return m.layer(convolved(m, m.embedded)); },
     true},
    {"running_sum_with_state", Cuts::anywhere, "keeps state",
     [](M& m) {
       const Port sums = m.op("Add", {running_sum(m, m.embedded), m.read("sum", {1, M::width})});
       m.assign("sum", m.slice(sums, m.integer(-1), m.integer(1 << 30), 1));
       return m.layer(sums);
     }},
    {"loop_with_state", Cuts::anywhere, "keeps state", [](M& m) { return m.layer(recurrent(m, true)); }},
    {"expert_of_found_rows", Cuts::anywhere, "", [](M& m) { return m.layer(expert_of_found_rows(m, false)); }},
    {"one_hot", Cuts::anywhere, "",
     [](M& m) {
       return m.layer(m.op("OneHot", {m.ids, m.integer(M::width), m.ir.scalar(1), m.ir.scalar(0)}, {{"axis", "-1"}}));
     }},
    {"channels_reversed_and_rolled", Cuts::anywhere, "",
     [](M& m) {
       const Port reversed = m.op("Reverse", {m.embedded, m.ir.integers({2})}, {{"mode", "index"}});
       return m.layer(m.op("Roll", {reversed, m.ir.integers({3}), m.ir.integers({2})}));
     }},

    {"no_mask", Cuts::never, "'attention'", [](M& m) { return m.layer(m.embedded, {}); }},
    {"one_key_ahead", Cuts::never, "'attention'",
     [](M& m) {
       return m.layer(m.embedded, m.additive(m.op("LessEqual", {m.key, m.op("Add", {m.query, m.integer(1)})})));
     }},
    {"prefix_seen_by_all", Cuts::never, "'attention'",
     [](M& m) {
       const Port seen = m.op("LogicalOr", {m.causal(), m.op("Less", {m.key, m.integer(40)})});
       return m.layer(m.project(m.embedded), m.additive(seen));
     }},
    {"first_row_hides_every_key", Cuts::never, "'attention'",
     [](M& m) {
       return m.layer(m.embedded, m.additive(m.op("Less", {m.key, m.query})));
     }},
    {"window_from_the_start_of_the_step", Cuts::never, "'attention'",
     [](M& m) {
       const Port recent = m.op("Greater", {m.key, m.op("Subtract", {m.past, m.integer(9)})});
       return m.layer(m.embedded, m.additive(m.all_of({m.causal(), recent})));
     }},
    {"softmax_over_later_keys", Cuts::never, "softmax 'culprit'",
     [](M& m) { return spelled_out(m, m.real(m.causal())); }},
    {"mean", Cuts::never, "reduce 'culprit'",
     [](M& m) {
       return m.layer(m.op("Subtract", {m.embedded, mean_of_step(m, m.embedded)}));
     },
     true},
    {"mean_before_a_state", Cuts::never, "reduce 'culprit'",
     [](M& m) {
       return m.layer(convolved(m, m.op("Subtract", {m.embedded, mean_of_step(m, m.embedded)})));
     }},
    {"running_sum", Cuts::never, "cumulative_sum 'culprit'", [](M& m) { return running_sum(m, m.layer(m.embedded)); }},
    {"running_sum_after_a_state", Cuts::never, "cumulative_sum 'culprit'",
     [](M& m) { return m.layer(running_sum(m, convolved(m, m.embedded))); }},
    {"sum_of_later_rows_in_the_cache", Cuts::never, "reduce 'culprit'",
     [](M& m) {
       const Port sum =
           m.op("Add", {m.ir.named(m.reduce("ReduceSum", m.embedded, {1}), "culprit"), m.read("sum", {1, M::width})});
       m.assign("sum", sum);
       return m.layer(m.op("Add", {m.embedded, sum}));
     }},
    {"loop_without_state", Cuts::never, "'culprit'", [](M& m) { return m.layer(recurrent(m, false)); }},
    {"expert_that_counts_its_rows", Cuts::never, "'culprit'",
     [](M& m) { return m.layer(expert_of_found_rows(m, true)); }},
    {"scaled_by_the_step", Cuts::never, "eltwise 'culprit'",
     [](M& m) {
       return m.layer(m.ir.named(m.op("Divide", {m.embedded, m.real(m.tokens)}), "culprit"));
     }},
    {"place_in_the_step", Cuts::never, "eltwise 'culprit'",
     [](M& m) {
       const Port places = m.real(m.unsqueeze(m.range(m.integer(0), m.tokens), {1}));
       return m.layer(m.ir.named(m.op("Add", {m.embedded, places}), "culprit"));
     }},
    {"rows_rolled", Cuts::never, "roll 'culprit'",
     [](M& m) {
       return m.layer(m.ir.named(m.op("Roll", {m.embedded, m.ir.integers({1}), m.ir.integers({1})}), "culprit"));
     }},
    {"rows_read_as_columns", Cuts::never, "'culprit'",
     [](M& m) {
       const Port swapped = m.op("Transpose", {m.embedded, m.ir.integers({0, 2, 1})});
       return m.layer(m.ir.named(m.op("Reshape", {swapped, m.op("ShapeOf", {m.embedded})}), "culprit"));
     }},
    {"convolution_without_state", Cuts::never, "convolution 'culprit'",
     [](M& m) {
       const Port order = m.ir.integers({0, 2, 1});
       const Port sums =
           m.op("Convolution",
                {m.op("Transpose", {m.embedded, order}), m.ir.constant(Random(2).tensor(f32, {M::width, M::width, 3}))},
                {{"pads_begin", "2"}, {"pads_end", "0"}});
       return m.layer(m.op("Transpose", {m.ir.named(sums, "culprit"), order}));
     }},
};

class StepRules : public testing::TestWithParam<Case> {};

TEST_P(StepRules, AreFoundWithAndWithoutFusion) {
  const Case& one = GetParam();
  const fs::path path = write_language_model(one.body, one.takes_positions);
  for (const bool fusion : {true, false}) {
    SCOPED_TRACE(fusion ? "fused" : "unfused");
    const graph::StepRules rules = compiled_graph(path, fusion).step_rules;
    EXPECT_EQ(rules.cannot_cut.empty(), one.cuts != Cuts::never) << rules.cannot_cut;
    EXPECT_EQ(rules.cannot_share.empty(), fusion && one.cannot_share.empty()) << rules.cannot_share;
    if (fusion) {
      EXPECT_THAT(rules.cannot_share, HasSubstr(one.cannot_share));
    }
    if (one.cuts == Cuts::never) continue;
    EXPECT_EQ(rules.text_length_input.has_value(), one.cuts == Cuts::by_regime);
    EXPECT_EQ(rules.regime(1), rules.regime(64));
    EXPECT_EQ(rules.regime(64) != rules.regime(65), one.cuts == Cuts::by_regime);
    EXPECT_EQ(rules.regime(65) != rules.regime(100000), one.name == "dynamic_ntk");
  }
  if (!one.generates) return;
  const bool keeps_cache = one.cuts != Cuts::never && one.name != "dynamic_ntk";
  EXPECT_EQ(expect_tokens_of_whole_texts(path, exact()), keeps_cache ? 71 : 0);
}

INSTANTIATE_TEST_SUITE_P(, StepRules, testing::ValuesIn(cases), [](const auto& entry) { return entry.param.name; });

TEST(ShortTexts, MayBeCutWhileAWindowThatCountsFromTheStepHidesNothing) {
  const fs::path path = write_language_model([](M& m) {
    const Port row = m.op("Subtract", {m.query, m.past});
    return m.layer(
        m.embedded,
        m.additive(m.all_of({m.causal(), m.op("Greater", {m.key, m.op("Subtract", {row, m.integer(4096)})})})));
  });
  const graph::StepRules rules = compiled_graph(path).step_rules;
  EXPECT_THAT(rules.cannot_cut, HasSubstr("'attention'"));
  EXPECT_EQ(rules.cuts_up_to, 4096);
  EXPECT_EQ(compiled_graph(write_language_model([](M& m) { return m.layer(m.embedded, {}); })).step_rules.cuts_up_to,
            0);
}

TEST(TextLength, IsGivenWithoutFusionAndIsNoPublicInput) {
  const fs::path path = write_language_model([](M& m) { return long_rope(m, longest(m)); });
  EXPECT_EQ(expect_tokens_of_whole_texts(path, unfused()), 71);
  EXPECT_EQ(Core().compile_model(path).inputs().size(), 4U);
}

TEST(TextLength, LeavesAPlainRequestAsTheModelSpellsIt) {
  const auto logits = [](const ModelBody& body, std::int64_t count) {
    InferRequest request = Core().compile_model(write_language_model(body), "", exact()).create_infer_request();
    return step(request, Random(1).tensor(i64, {1, count}, 0, M::vocabulary - 1), 0);
  };
  for (const std::int64_t count : {64, 65}) {
    EXPECT_LE(relative_error(logits([](M& m) { return long_rope(m, longest(m)); }, count),
                             logits([&](M& m) { return long_rope(m, m.integer(count)); }, count)),
              1e-5);
  }
}

TEST(SharedSteps, SuitTheSyntheticModels) {
  models::Architecture windowed = models::find_architecture("qwen2-tiny");
  windowed.window = 11;
  for (const auto& architecture : {windowed, models::find_architecture("qwen3-moe-tiny")}) {
    const fs::path path = models::write_synthetic(architecture, scratch_folder());
    EXPECT_EQ(compiled_graph(path).step_rules.cannot_share, "");
    EXPECT_EQ(compiled_graph(path, false).step_rules.cannot_cut, "");
  }
}

fs::path exported(const std::string& name) {
  const char* root = std::getenv("NIBBLE_TEST_EXPORTS");
  return root != nullptr && fs::exists(fs::path(root) / name) ? fs::path(root) / name : fs::path();
}

TEST(SharedSteps, SuitEveryExport) {
  if (exported("").empty()) GTEST_SKIP() << "SKIPPED: there are no exports; tools/get-exports makes them";
  for (const auto& entry : fs::recursive_directory_iterator(exported(""))) {
    const bool is_gpt2 = entry.path().filename().string().starts_with("distilgpt2");
    if (!is_gpt2 && !fs::exists(entry.path() / "logits.npy")) continue;
    EXPECT_EQ(compiled_graph(entry.path()).step_rules.cannot_share, "") << entry.path();
    // Unfused, Granite sorts the rows of a step by their experts, which no rule follows.
    if (entry.path().filename().string().starts_with("granitemoe")) continue;
    EXPECT_EQ(compiled_graph(entry.path(), false).step_rules.cannot_cut, "") << entry.path();
  }
}

TEST(TextLength, GivesAnExportWithLongRopeTheTokensOfWholeTexts) {
  const fs::path path = exported("phi3_longrope-asym");
  if (path.empty()) GTEST_SKIP() << "SKIPPED: there is no export of phi3_longrope-asym; tools/get-exports makes it";
  EXPECT_EQ(expect_tokens_of_whole_texts(path, exact()), 71);
}

}  // namespace
}  // namespace nibble::test
