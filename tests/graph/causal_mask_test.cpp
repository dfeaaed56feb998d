#include "graph/evaluation.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/sources.hpp"
#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

using M = LanguageModel;

constexpr double lowest = std::numeric_limits<float>::lowest();

/// Attention that is the mean position of the keys that a query sees.
fs::path mean_of_seen_keys(const ModelBody& mask) {
  return write_model([&](IrBuilder& ir) {
    M m(ir);
    const Port zeros = m.op("Multiply", {m.embedded, ir.scalar(0)});
    return std::vector{m.attend(zeros, zeros, m.op("Add", {zeros, m.real(m.unsqueeze(m.positions, {2}))}), mask(m))};
  });
}

/// What the fused attention has made of its mask.
std::string rule_of(const fs::path& model) {
  const graph::Graph graph = compiled_graph(model);
  for (const graph::Node* node : graph.nodes()) {
    const auto* attention = node->as<graph::CachedAttention>();
    if (attention == nullptr) continue;
    const selector::Attention& fixed = attention->fixed;
    return !fixed.causal ? "tensor" : fmt::format("window {}{}", fixed.window, fixed.padding ? ", padding" : "");
  }
  return "not fused";
}

Port distance(M& m) { return m.op("Subtract", {m.query, m.key}); }

Port causal_and(M& m, Port condition) { return m.additive(m.all_of({m.causal(), condition, m.present})); }

Port blocks_of_eight(M& m) {
  const auto block = [&](Port position) { return m.op("Divide", {position, m.integer(8)}); };
  return causal_and(m, m.op("Less", {m.op("Subtract", {block(m.query), block(m.key)}), m.integer(8)}));
}

/// transformers 4.38 to 4.52: an upper triangle times a comparison, into a slice of which the padding is written.
Port written_in_place(M& m, std::int64_t spare_columns) {
  const Port columns = m.op("Add", {m.total, m.integer(spare_columns)});
  const Port column = m.range(m.integer(0), columns);
  const Port above =
      m.op("GreaterEqual", {column, m.unsqueeze(m.range(m.integer(1), m.op("Add", {m.tokens, m.integer(1)})), {1})});
  const Port triangle =
      m.op("Select", {above, m.op("Broadcast", {m.ir.scalar(lowest), m.shape({m.tokens, columns})}), m.ir.scalar(0)});
  const Port causal = m.op("Multiply", {triangle, m.real(m.op("Greater", {column, m.query}))});
  const Port shape = m.shape({m.batch, m.integer(1), m.tokens, columns});
  const Port all = m.op("Broadcast", {causal, shape}, {{"mode", "bidirectional"}});
  const auto of_keys = [&](Port x) { return m.slice(x, m.integer(0), m.size(m.attention_mask, 1), 3); };
  const Port is_padding =
      m.op("Equal", {m.op("Add", {of_keys(all), m.real(m.unsqueeze(m.attention_mask, {1, 2}))}), m.ir.scalar(0)});
  const Port count = m.reduce("ReduceProd", m.ir.convert(shape, i32), {0}, false);
  const Port places = m.op("Range", {m.ir.scalar(0, i32), count, m.ir.scalar(1, i32)}, {{"output_type", "i32"}});
  const auto reshaped = [&](Port x, const Integers& sizes) { return m.op("Reshape", {x, m.ir.integers(sizes)}); };
  const Port written =
      m.op("ScatterNDUpdate", {reshaped(all, {-1}), reshaped(of_keys(m.op("Reshape", {places, shape})), {-1, 1}),
                               reshaped(m.op("Select", {is_padding, m.ir.scalar(lowest), of_keys(all)}), {-1})});
  return of_keys(m.op("Reshape", {written, shape}));
}

/// transformers before 4.38: a square for the new tokens behind zeros for the past, and the inverted padding.
Port square_behind_zeros(M& m) {
  const Port place = m.range(m.integer(0), m.tokens);
  const Port seen = m.op("Less", {place, m.unsqueeze(m.op("Add", {place, m.integer(1)}), {1})});
  const Port causal = m.concat({m.op("Broadcast", {m.ir.scalar(0), m.shape({m.tokens, m.past})}),
                                m.op("Select", {seen, m.ir.scalar(0), m.ir.scalar(lowest)})},
                               1);
  const Port inverted = m.op("Subtract", {m.ir.scalar(1), m.real(m.unsqueeze(m.attention_mask, {1, 2}))});
  return m.op("Add", {causal, m.op("Select", {m.ir.convert(inverted, boolean), m.ir.scalar(lowest), inverted})});
}

/// The step's part of a constant band of 300 rows, with one element flipped if `flaw` is given.
Port from_constant(M& m, std::int64_t window, std::optional<std::size_t> flaw = {}) {
  constexpr std::int64_t rows = 300;
  Tensor band(boolean, {1, 1, rows, rows});
  for (std::int64_t i = 0; i < rows * rows; ++i)
    band.set_integer(i, i % rows <= i / rows && i / rows - i % rows < window ? 1 : 0);
  if (flaw) band.set_integer(*flaw, 1 - band.get_integer(*flaw));
  return m.all_of({m.slice(m.slice(m.ir.constant(band), m.past, m.total, 2), m.integer(0), m.total, 3), m.present});
}

struct Case {
  std::string name, rule;
  ModelBody mask;
};

void PrintTo(const Case& one, std::ostream* out) { *out << one.name; }

const std::vector<Case> cases{
    {"boolean", "window 0", [](M& m) { return m.causal(); }},
    {"window", "window 262144, padding",
     [](M& m) {
       return causal_and(m, m.op("Less", {distance(m), m.integer(262144)}));
     }},
    {"narrower_of_two_windows", "window 6, padding",
     [](M& m) {
       return causal_and(
           m, m.all_of({m.op("Less", {distance(m), m.integer(70)}), m.op("LessEqual", {distance(m), m.integer(5)})}));
     }},
    {"in_floats", "window 0",
     [](M& m) {
       return m.additive(m.op("GreaterEqual", {m.real(m.query), m.real(m.key)}));
     }},
    {"expanded_to_the_larger_sizes", "window 0, padding",
     [](M& m) {
       const Port wanted = m.shape({m.batch, m.integer(1), m.tokens, m.total});
       return m.all_of(
           {m.causal(), m.op("Broadcast", {m.present, m.op("Maximum", {m.op("ShapeOf", {m.present}), wanted})})});
     }},
    {"written_in_place", "window 0, padding", [](M& m) { return written_in_place(m, 0); }},
    {"written_beside_a_spare_column", "window 0, padding", [](M& m) { return written_in_place(m, 1); }},
    {"square_behind_zeros", "window 0, padding", square_behind_zeros},
    {"rows_that_see_nothing_see_all", "window 0, padding",
     [](M& m) {
       const Port mask = written_in_place(m, 0);
       const Port is_blind = m.reduce("ReduceLogicalAnd", m.op("Equal", {mask, m.ir.scalar(lowest)}), {3});
       return m.op("Multiply", {mask, m.real(m.op("LogicalNot", {is_blind}))});
     }},
    {"constant_triangle", "window 0, padding", [](M& m) { return from_constant(m, 300); }},
    {"constant_band", "window 24, padding", [](M& m) { return from_constant(m, 24); }},

    {"constant_with_a_flaw", "tensor", [](M& m) { return from_constant(m, 300, 290 * 300 + 7); }},
    {"blocks_of_eight", "tensor", blocks_of_eight},
    {"square_of_the_distance", "tensor",
     [](M& m) {
       return causal_and(m, m.op("NotEqual", {m.op("Multiply", {distance(m), distance(m)}),
                                              m.op("Multiply", {m.total, m.integer(8)})}));
     }},
    {"positions_in_eight_bits", "tensor",
     [](M& m) {
       return m.additive(m.op("LessEqual", {m.ir.convert(m.key, u8), m.ir.convert(m.query, u8)}));
     }},
    {"product_that_overflows", "tensor",
     [](M& m) {
       const Port large = m.op("Multiply", {m.ir.convert(m.key, i32), m.ir.scalar(1 << 24, i32)});
       return causal_and(m, m.op("GreaterEqual", {large, m.ir.scalar(0, i32)}));
     }},
    {"only_in_short_steps", "tensor",
     [](M& m) {
       return m.additive(
           m.op("LogicalOr", {m.causal(), m.op("Greater", {m.tokens, m.op("Multiply", {m.batch, m.integer(8)})})}));
     }},
    {"padding_of_the_first_sequence", "tensor",
     [](M& m) {
       return m.all_of({m.causal(), m.slice(m.present, m.integer(0), m.integer(1), 0)});
     }},
    {"own_key_always_seen", "tensor",
     [](M& m) {
       return m.op("LogicalOr", {m.all_of({m.causal(), m.present}), m.op("Equal", {m.key, m.query})});
     }},
    {"hides_too_little", "tensor",
     [](M& m) {
       return m.op("Select", {m.causal(), m.ir.scalar(0), m.ir.scalar(-20)});
     }},
    {"by_given_positions", "tensor",
     [](M& m) {
       return m.op("LessEqual", {m.key, m.unsqueeze(m.positions, {1, 3})});
     }},
};

class MaskForms : public testing::TestWithParam<Case> {};

TEST_P(MaskForms, AreReplacedOnlyWhereTheRuleIsProved) {
  EXPECT_EQ(rule_of(mean_of_seen_keys(GetParam().mask)), GetParam().rule);
}

INSTANTIATE_TEST_SUITE_P(, MaskForms, testing::ValuesIn(cases), [](const auto& entry) { return entry.param.name; });

TEST(Masks, ARuleThatShowsOnlyInLongTextsIsKept) {
  InferRequest request = Core().compile_model(mean_of_seen_keys(blocks_of_eight)).create_infer_request();
  bench::set_step(request, Tensor(i64, {1, 80}), 0);
  request.infer();
  EXPECT_NEAR(request.get_output_tensor().get_float(79 * M::width), 47.5, 0.05);
}

TEST(AttentionInputs, AShapeThatChangesOnlyInLongStepsIsNotFused) {
  // Beyond 64 tokens the queries are those of the first row alone.
  const auto model = [](std::int64_t limit) {
    return write_model([&](IrBuilder& ir) {
      M m(ir);
      const Port rows = m.op("Select", {m.op("Greater", {m.tokens, m.integer(limit)}), m.integer(1), m.tokens});
      return std::vector{m.attend(m.slice(m.embedded, m.integer(0), rows, 1), m.embedded, m.embedded, {})};
    });
  };
  EXPECT_EQ(rule_of(model(64)), "not fused");
  EXPECT_EQ(rule_of(write_language_model([](M& m) { return m.layer(m.embedded, {}); })), "tensor");
}

/// Conditions that are often, but not always, a causal mask with a window and padding.
class RandomMask {
 public:
  RandomMask(M& model, std::uint64_t seed) : m_(model), random_(seed) {}

  Port mask() {
    std::vector conditions{holds(m_.query, m_.key, 0)};
    for (std::int64_t more = random_.integer(0, 2); more > 0; --more) conditions.push_back(condition(2));
    // Every query sees itself, since fusion may change a row that sees nothing.
    Port seen = m_.op("LogicalOr", {m_.all_of(conditions), m_.op("Equal", {m_.key, m_.query})});
    if (random_.integer(0, 1) == 0) seen = m_.all_of({seen, m_.present});
    return m_.additive(seen);
  }

 private:
  /// a - b >= least, in one of its spellings.
  Port holds(Port a, Port b, std::int64_t least) {
    const Port bound = m_.op("Add", {b, m_.integer(least)});
    switch (random_.integer(0, 2)) {
      case 0: return m_.op("LessEqual", {bound, a});
      case 1: return m_.op("LogicalNot", {m_.op("Less", {a, bound})});
      default: return m_.op("Equal", {m_.op("Maximum", {a, bound}), a});
    }
  }

  Port number(int depth) {
    if (depth == 0) return std::array{m_.query, m_.key, m_.query, m_.key, m_.total, m_.past}.at(random_.integer(0, 5));
    const Port a = number(depth - 1);
    const Port b = random_.integer(0, 2) == 0 ? number(0) : m_.integer(random_.integer(1, 9));
    const char* operation =
        std::array{"Add", "Subtract", "Multiply", "Divide", "FloorMod", "Minimum", "Maximum"}.at(random_.integer(0, 6));
    return m_.op(operation, {a, b});
  }

  Port condition(int depth) {
    const std::int64_t kind = random_.integer(depth == 0 ? 1 : 0, 3);
    if (kind == 0) {
      const Port first = condition(depth - 1);
      const Port second = condition(depth - 1);
      return m_.op(random_.integer(0, 1) == 0 ? "LogicalOr" : "LogicalAnd", {first, second});
    }
    if (kind == 1) return holds(m_.key, m_.query, -random_.integer(1, 60));
    const Port a = number(static_cast<int>(random_.integer(0, 2)));
    const Port b = number(static_cast<int>(random_.integer(0, 1)));
    return holds(a, b, -random_.integer(0, 40));
  }

  M& m_;
  Random random_;
};

/// The elements of an unfused model's mask for a step of one text without padding, computed on the host.
Floats mask_of(const graph::Graph& plain, std::int64_t length, std::int64_t past, std::int64_t tokens) {
  const auto shape = [&](const graph::Node& node, graph::Operands) -> std::optional<Shape> {
    if (node.as<graph::ReadValue>() != nullptr) return Shape{1, 1, past, M::width};
    if (node.as<graph::Parameter>() == nullptr || node.shape->empty()) return std::nullopt;
    if (node.shape->size() == 1) return Shape{1};
    return Shape{1, &node == plain.inputs[1].node ? past + tokens : tokens};
  };
  const auto value = [&](graph::Value of) {
    if (of->name == "text_length") return integers({}, {length});

    return of.node == plain.inputs[1].node ? filled({1, past + tokens}, 1, i64) : Tensor();
  };
  graph::Evaluation step(plain, {shape, value});
  for (const graph::Node* node : plain.nodes()) {
    step.infer(*node);
    if (node->as<graph::Attention>() != nullptr)
      return step.value(node->inputs[graph::Attention::mask_input]).to_floats();
  }
  return {};
}

TEST(Masks, RandomOnesDoWhatIsProvedOfThem) {
  constexpr std::int64_t length = 90;
  for (std::uint64_t seed = 100; seed < 400; ++seed) {
    const fs::path path = write_language_model([&](M& m) { return m.layer(m.embedded, RandomMask(m, seed).mask()); });
    const std::string rule = rule_of(path);
    const graph::Graph plain = compiled_graph(path, false);
    if (rule == "tensor" && !plain.step_rules.cannot_cut.empty()) continue;
    const std::int64_t window = rule == "tensor" ? 0 : std::stoi(rule.substr(rule.find(' ')));
    const Floats whole = mask_of(plain, length, 0, length);
    for (const auto& [past, tokens] :
         {std::pair<std::int64_t, std::int64_t>{0, length}, {0, 1}, {7, 30}, {length - 1, 1}}) {
      Floats expected;
      for (std::int64_t query = past; query < past + tokens; ++query) {
        for (std::int64_t key = 0; key < past + tokens; ++key) {
          const bool seen = key <= query && (window == 0 || query - key < window);
          expected.push_back(rule == "tensor" ? whole[query * length + key] : seen ? 0 : -65504);
        }
      }
      ASSERT_EQ(mask_of(plain, length, past, tokens), expected) << "seed " << seed << ", " << rule;
    }
  }
}

TEST(Masks, RandomOnesGiveTheSameResultsFusedAndUnfused) {
  std::map<bool, int> counts;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const fs::path path = mean_of_seen_keys([&](M& m) { return RandomMask(m, seed).mask(); });
    // A mask that is kept takes kernels of its own, and has little to show.
    const bool is_replaced = rule_of(path) != "tensor";
    if (++counts[is_replaced] > (is_replaced ? 16 : 2)) continue;
    InferRequest fused = Core().compile_model(path, "", exact()).create_infer_request();
    InferRequest plain = Core().compile_model(path, "", unfused()).create_infer_request();
    std::int64_t past = 0;
    for (const std::int64_t count : {70, 61}) {
      Tensor padding = filled({2, past + count}, 1, i64);
      // Of the earlier steps' keys only, so that no query is padding.
      for (std::int64_t key = 3; key < past; key += 7) padding.set_integer(key, 0);
      for (InferRequest* request : {&fused, &plain}) {
        bench::set_step(*request, Tensor(i64, {2, count}), past);
        request->set_tensor("attention_mask", padding);
        request->infer();
      }
      EXPECT_LE(relative_error(fused.get_output_tensor(), plain.get_output_tensor()), 1e-5) << "seed " << seed;
      past += count;
    }
  }
  EXPECT_GE(counts[true], 16);
  EXPECT_GE(counts[false], 16);
}

}  // namespace
}  // namespace nibble::test
