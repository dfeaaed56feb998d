#include "tools/references/recurrent_problems.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "graph/kv/step.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

using enum DataType;
using Numbers = std::vector<double>;

struct LaidOut {
  struct Token {
    std::int64_t row, position;
    graph::Page to;
  };
  struct Run {
    graph::Page from;
    std::vector<Token> tokens = {};
  };

  std::vector<Run> runs;
  std::int64_t rows = 0;
  graph::Page slots = 1;
  Tensor words;
};

LaidOut lay_out(const std::vector<StepRun>& runs) {
  LaidOut out;
  std::deque<graph::States> states;
  graph::Step step{std::vector<graph::Step::Sequence>(runs.size())};
  for (const StepRun& run : runs) {
    graph::States& own = states.emplace_back();
    const std::int64_t past = run.continues ? 5 + out.rows : 0;
    const auto keep = [&](std::int64_t count) {
      return *(own[past + count] = std::make_shared<graph::Page>(out.slots++));
    };
    LaidOut::Run& laid = out.runs.emplace_back(LaidOut::Run{run.continues ? keep(0) : graph::no_page});
    if (run.rows > 1) step.sequences.push_back({out.rows, run.rows - 1, past, {}, &own});
    for (std::int64_t count = 1; count <= run.rows; ++count) {
      const bool kept = count == run.rows || std::ranges::count(run.checkpoints, count) > 0;
      laid.tokens.push_back({count < run.rows ? out.rows++ : 0, past + count - 1, kept ? keep(count) : graph::no_page});
    }
  }
  const std::int64_t filler = out.rows > 0 ? 2 : 1;
  step.sequences.push_back({out.rows, filler});
  out.runs.push_back({graph::no_page});
  for (std::int64_t i = 0; i < filler; ++i) out.runs.back().tokens.push_back({out.rows++, i, graph::no_page});
  for (std::size_t i = 0; i < runs.size(); ++i) {
    LaidOut::Token& last = out.runs[i].tokens.back();
    step.sequences[i] = {last.row = out.rows++, 1, last.position, {}, &states[i]};
  }
  const std::vector<std::int32_t> words = step.to_words(true);
  out.words = Tensor::from_integers(i32, {std::ssize(words)}, std::vector<std::int64_t>(words.begin(), words.end()));
  return out;
}

double at(const Tensor& tensor, std::int64_t index) { return tensor.data<float>()[index]; }
double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// Advances a state by one row, and writes that row's results.
using Advance = std::function<void(Numbers& state, std::int64_t row, std::span<double> results)>;

/// The kernels get a copy of the pool as their second output, which shows what they write and guards its end.
template <class Params>
Problem layer_problem(const Params& params, std::vector<Tensor> inputs, const LaidOut& step, std::int64_t width,
                      std::int64_t state_floats, const Advance& advance) {
  const std::int64_t slot = selector::slot_floats(state_floats);
  const Tensor pool = models::Random(9).tensor(f32, {step.slots * slot});
  inputs.resize(Params::inputs);
  inputs[Params::state_input] = pool;
  inputs[Params::step_input] = step.words;

  Numbers results(static_cast<std::size_t>(step.rows * width));
  Numbers states = pool.to_floats();
  for (const LaidOut::Run& run : step.runs) {
    Numbers state(static_cast<std::size_t>(state_floats));
    if (run.from != graph::no_page) std::copy_n(states.begin() + run.from * slot, state_floats, state.begin());
    for (const LaidOut::Token& token : run.tokens) {
      advance(state, token.row, {results.data() + token.row * width, static_cast<std::size_t>(width)});
      if (token.to != graph::no_page) std::ranges::copy(state, states.begin() + token.to * slot);
    }
  }

  const auto on_copy = [bytes = static_cast<std::int64_t>(pool.get_byte_size())](selector::Plan plan) {
    for (selector::Item& item : plan.items) args_of(item)[Params::state_input] = selector::Arg::output(1);
    plan.items.insert(plan.items.begin(),
                      selector::Copy{bytes, {selector::Arg::input(Params::state_input), selector::Arg::output(1)}});
    return plan;
  };
  const auto select = [=](const selector::Context& context) {
    selector::Selection selection = selector::select(params, context);
    for (selector::Candidate& candidate : selection.candidates) {
      if (candidate.plan)
        candidate.plan = [=, plan = candidate.plan](const selector::Knobs& knobs) { return on_copy(plan(knobs)); };
      candidate.portable_plan = {};
    }
    return selection;
  };
  Problem problem{select, std::move(inputs), {}, {{f32, {step.rows, width}}, {f32, pool.get_shape()}}};
  problem.bytes = 8 * (std::ssize(step.runs) * state_floats + step.rows * width);
  problem.error = [expected = std::array{results, states}](const std::vector<Tensor>& out) {
    std::array<ErrorSum, 2> sums;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      for (std::size_t j = 0; j < expected[i].size(); ++j) sums[i].add(out[i].data<float>()[j], expected[i][j]);
    }
    return std::max(sums[0].value(), sums[1].value());
  };
  return problem;
}

/// Random operands, each with columns to spare on both sides.
class Operands {
 public:
  Operands(std::span<selector::OperandColumns> sources, const std::vector<std::int64_t>& widths, std::int64_t rows)
      : sources_(sources) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      sources[i] = {static_cast<std::int32_t>(i + 1), static_cast<std::int32_t>(widths[i] + 9)};
      tensors.push_back(models::Random(i).tensor(f32, {rows, sources[i].width}, -2, 2));
    }
  }

  double operator()(std::size_t operand, std::int64_t row, std::int64_t column) const {
    return at(tensors[operand], row * sources_[operand].width + sources_[operand].start + column);
  }

  std::vector<Tensor> tensors;

 private:
  std::span<const selector::OperandColumns> sources_;
};

}  // namespace

Problem short_convolution_problem(selector::ShortConvolution c, const std::vector<StepRun>& runs) {
  using enum selector::ShortConvolution::Input;
  const LaidOut step = lay_out(runs);
  c.rows = step.rows;
  const Operands operands(c.sources, {c.channels, c.channels, c.channels}, step.rows);
  const auto column = [&](std::int64_t operand, std::int64_t channel) {
    return (c.channels - channel + operand) % c.channels;
  };
  std::vector<std::int64_t> columns;
  for (std::int64_t i = 0; i < 3 * c.channels; ++i) columns.push_back(column(i / c.channels, i % c.channels));
  const Tensor filters = models::Random(7).tensor(f32, {c.channels, c.taps});
  const Tensor bias = models::Random(8).tensor(f32, {c.channels});

  const Advance advance = [&](Numbers& state, std::int64_t row, std::span<double> results) {
    for (std::int64_t channel = 0; channel < c.channels; ++channel) {
      const auto operand = [&](std::uint8_t input) { return operands(input, row, column(input, channel)); };
      const auto own = state.begin() + channel * c.kept;
      Numbers window(own, own + c.kept);
      window.push_back(operand(x_input) * (c.before ? operand(before_input) : 1));
      std::copy(window.begin() + 1, window.end(), own);
      double sum = std::inner_product(window.end() - c.taps, window.end(), filters.data<float>() + channel * c.taps,
                                      c.bias ? at(bias, channel) : 0);
      if (c.silu) sum *= logistic(sum);
      results[static_cast<std::size_t>(channel)] = sum * (c.after ? operand(after_input) : 1);
    }
  };
  return layer_problem(c,
                       {operands.tensors[x_input], c.before ? operands.tensors[before_input] : Tensor{},
                        c.after ? operands.tensors[after_input] : Tensor{},
                        Tensor::from_integers(i32, {3, c.channels}, columns), filters, c.bias ? bias : Tensor{}},
                       step, c.channels, c.channels * c.kept, advance);
}

Problem delta_rule_problem(selector::DeltaRule rule, const std::vector<StepRun>& runs) {
  using enum selector::DeltaRule::Input;
  const LaidOut step = lay_out(runs);
  rule.rows = step.rows;
  rule.short_runs = std::ranges::count(runs, 1, &StepRun::rows);
  rule.long_runs = std::ssize(runs) - rule.short_runs;
  const std::vector<std::int64_t> dims{rule.key_dim, rule.key_dim, rule.value_dim, 1, 1, rule.value_dim};
  std::vector<std::int64_t> widths;
  std::vector<std::int64_t> columns;
  for (std::size_t input = 0; input < dims.size(); ++input) {
    widths.push_back(rule.heads * dims[input]);
    for (std::int64_t head = 0; head < rule.heads; ++head)
      columns.push_back((input <= k_input ? head / 2 : rule.heads - 1 - head) * dims[input]);
  }
  const Operands operands(rule.sources, widths, step.rows);
  // From heads that hardly forget to one that forgets all with every token.
  Tensor decays = models::Random(7).tensor(f32, {2, rule.heads});
  for (std::int64_t head = 0; head < rule.heads; ++head)
    decays.data<float>()[head] = std::array{-0.01F, -0.3F, -200.0F}[static_cast<std::size_t>(head % 3)];
  const Tensor gamma = models::Random(8).tensor(f32, {rule.value_dim}, 0.5, 1.5);

  const Advance advance = [&](Numbers& state, std::int64_t row, std::span<double> results) {
    for (std::int64_t head = 0; head < rule.heads; ++head) {
      const auto operand = [&](std::uint8_t input, std::int64_t i) {
        return operands(input, row, columns[static_cast<std::size_t>(input * rule.heads + head)] + i);
      };
      const auto unit = [&](std::uint8_t input, double scale) {
        Numbers vector;
        for (std::int64_t i = 0; i < rule.key_dim; ++i) vector.push_back(operand(input, i));
        scale /=
            std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), double{rule.length_epsilon}));
        for (double& element : vector) element *= scale;
        return vector;
      };
      const Numbers q = unit(q_input, rule.query_scale);
      const Numbers k = unit(k_input, 1);
      const double decay =
          std::pow(1 + std::exp(operand(a_input, 0) + at(decays, rule.heads + head)), at(decays, head));
      double* y = results.data() + head * rule.value_dim;
      for (std::int64_t j = 0; j < rule.value_dim; ++j) {
        double* column = state.data() + head * rule.key_dim * rule.value_dim + j;
        const auto element = [&](std::size_t i) -> double& {
          return column[static_cast<std::int64_t>(i) * rule.value_dim];
        };
        double update = operand(v_input, j);
        for (std::size_t i = 0; i < k.size(); ++i) update -= (element(i) *= decay) * k[i];
        update *= logistic(operand(b_input, 0));
        for (std::size_t i = 0; i < k.size(); ++i) y[j] += (element(i) += k[i] * update) * q[i];
      }
      const double mean = std::inner_product(y, y + rule.value_dim, y, 0.0) / static_cast<double>(rule.value_dim);
      for (std::int64_t j = 0; j < rule.value_dim; ++j)
        y[j] *=
            at(gamma, j) * operand(z_input, j) * logistic(operand(z_input, j)) / std::sqrt(mean + rule.norm_epsilon);
    }
  };
  std::vector<Tensor> given = operands.tensors;
  given.insert(given.end(), {Tensor::from_integers(i32, {std::ssize(columns)}, columns), decays, gamma});
  return layer_problem(rule, given, step, rule.heads * rule.value_dim, rule.heads * rule.key_dim * rule.value_dim,
                       advance);
}

Problem token_positions_problem(const std::vector<StepRun>& runs) {
  const LaidOut step = lay_out(runs);
  Tensor expected(i64, {step.rows});
  for (const LaidOut::Run& run : step.runs) {
    for (const LaidOut::Token& token : run.tokens)
      expected.set_integer(static_cast<std::size_t>(token.row), token.position);
  }
  const selector::TokenPositions positions{i64, step.rows};
  return {[=](const selector::Context& context) { return selector::select(positions, context); },
          {step.words},
          {},
          {{i64, {step.rows}}},
          [=](const std::vector<Tensor>& out) { return relative_error(out[0], expected); }};
}

}  // namespace nibble::bench
