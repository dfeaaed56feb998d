#include "src/llm/step_inputs.hpp"

#include <algorithm>
#include <numeric>

#include "base/fail.hpp"

namespace nibble::llm {

StepInputs::StepInputs(graph::Network& network) : network_(network) {
  const graph::Graph& graph = network.program().graph();
  ids_ = find_port(graph.inputs, "input_ids", "input");
  if (graph.first_position == nullptr || graph.outputs[0].type != DataType::f32) {
    fail(
        "generation needs a stateful model whose first output is f32 logits [batch, tokens, vocabulary]. Export it "
        "with --task text-generation-with-past");
  }
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    const auto is = [&](std::string_view name) { return std::ranges::count(graph.inputs[i].names, name) > 0; };
    if (is("attention_mask")) {
      mask_ = i;
    } else if (is("position_ids")) {
      positions_ = i;
    } else if (is("beam_idx")) {
      beams_ = i;
    } else if (i != ids_ && !graph.inputs[i].preset) {
      fail("generation cannot fill the model's input '{}'", graph.inputs[i].names[0]);
    }
  }
  if (is_floating(token_type()) || is_floating(position_type()))
    fail("the model's input_ids and position_ids must be integers");
}

void StepInputs::set(std::span<const std::int64_t> tokens, std::int64_t past) {
  const std::int64_t count = std::ssize(tokens);
  network_.set_input(ids_, Tensor::from_integers(token_type(), {1, count}, tokens));
  if (positions_) {
    std::vector<std::int64_t> positions(tokens.size());
    std::iota(positions.begin(), positions.end(), past);
    network_.set_input(*positions_, Tensor::from_integers(position_type(), {1, count}, positions));
  }
  if (beams_) network_.set_input(*beams_, Tensor(type_of(*beams_), {1}));
  if (!mask_) return;
  if (std::cmp_less(ones_.get_size(), past + count)) {
    const std::vector<std::int64_t> ones(static_cast<std::size_t>(2 * (past + count)), 1);
    ones_ = Tensor::from_integers(type_of(*mask_), {std::ssize(ones)}, ones);
  }
  network_.set_input(*mask_, Tensor(type_of(*mask_), {1, past + count}, ones_.data(), std::make_shared<Tensor>(ones_)));
}

void StepInputs::set_from_device(std::int64_t past) {
  set(std::array<std::int64_t, 1>{}, past);
  network_.keep_input_on_device(ids_);
  if (positions_) network_.keep_input_on_device(*positions_);
}

void StepInputs::set_text_length(std::int64_t length) {
  if (const auto input = network_.program().graph().step_rules.text_length_input)
    network_.set_input(*input, Tensor::from_integers(DataType::i64, {}, {&length, 1}));
}

bool StepInputs::can_come_from_device() const {
  const graph::Program& program = network_.program();
  const auto placement = [&](std::size_t input) { return program.placement(*program.graph().inputs[input].node); };
  return placement(ids_).device && !placement(ids_).host && !(positions_ && placement(*positions_).host);
}

}  // namespace nibble::llm
