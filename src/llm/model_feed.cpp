#include "src/llm/model_feed.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "kernel_selector/step_inputs/step_inputs.hpp"

namespace nibble::llm {

ModelFeed::ModelFeed(graph::Network& network) : network_(network) {
  const graph::Program& program = network.program();
  const graph::Graph& graph = program.graph();
  const std::span<const graph::Port> inputs = program.declared_inputs();
  ids_ = find_port(inputs, "input_ids", "input");
  if (graph.first_position == nullptr || graph.outputs[0].type != DataType::f32) {
    fail(
        "generation needs a stateful model whose first output is f32 logits [batch, tokens, vocabulary]. Export it "
        "with --task text-generation-with-past");
  }
  first_position_ = program.input_of(*graph.first_position);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto is = [&](std::string_view name) { return std::ranges::count(inputs[i].names, name) > 0; };
    if (is("attention_mask")) {
      mask_ = i;
    } else if (is("position_ids")) {
      positions_ = i;
    } else if (is("beam_idx")) {
      beams_ = i;
    } else if (i != ids_) {
      fail("generation cannot fill the model's input '{}'", inputs[i].names[0]);
    }
  }
  if (is_floating(type_of(ids_)) || is_floating(type_of(positions_.value_or(ids_))))
    fail("the model's input_ids and position_ids must be integers");
  vocabulary_ = graph.outputs[0].node->shape->back();
  if (vocabulary_ <= 0 || vocabulary_ > 1 << 30) fail("generation needs logits of a fixed width");
}

void ModelFeed::set_integers(std::size_t input, const Shape& shape, const std::vector<std::int64_t>& values) {
  network_.inputs().set(input, Tensor::from_integers(type_of(input), shape, values));
}

std::optional<graph::Arrival> ModelFeed::fill_rows(std::int64_t rows, std::int64_t rows_at, const ocl::Buffer& drawn,
                                                   std::size_t part) {
  const graph::Program& program = network_.program();
  const selector::StepInputs inputs{type_of(ids_), type_of(positions_.value_or(ids_)), rows_at, rows};
  const auto fill = [&](std::size_t on, const ocl::Buffer* tokens, const ocl::Buffer* positions) {
    network_.stream(on).run(plan(inputs, program.device(on)),
                            {{&network_.step_buffer(on), tokens != nullptr ? &drawn : nullptr}, {tokens, positions}});
  };
  const std::size_t room = byte_size(DataType::i64, {rows});
  for (ocl::Buffer* buffer : {&token_buffer_, &position_buffer_}) program.runtime()->reserve(*buffer, room);
  if (part == 0) {
    fill(0, &token_buffer_, &position_buffer_);
    return {};
  }
  program.runtime(part)->reserve(far_tokens_, room);
  fill(part, &far_tokens_, nullptr);
  way_back_.send(network_.stream(part), far_tokens_, byte_size(type_of(ids_), {rows}));
  if (positions_) fill(0, nullptr, &position_buffer_);
  if (!program.placement(*program.graph().inputs[ids_].node).host) return graph::Arrival{&way_back_, 0, &token_buffer_};
  way_back_.receive(network_.stream(), token_buffer_);
  return {};
}

std::optional<graph::Arrival> ModelFeed::set(const Sizes& sizes, std::int64_t rows_at, const ocl::Buffer& drawn,
                                             std::size_t part) {
  const graph::Program& program = network_.program();
  const std::optional<graph::Arrival> late_tokens = fill_rows(sizes.rows, rows_at, drawn, part);
  network_.inputs().lend(ids_, token_buffer_, {1, sizes.rows});
  if (positions_) network_.inputs().lend(*positions_, position_buffer_, {1, sizes.rows});
  if (beams_) set_integers(*beams_, {1}, {0});
  set_integers(first_position_, {1}, {sizes.first_logits});
  if (!program.kv().caches.empty()) set_integers(program.kv().sizes_input, {3}, sizes.for_attention());
  if (const auto& length = program.graph().step_rules.text_length_input) set_integers(*length, {}, {sizes.text_length});
  if (mask_) set_mask(*mask_, sizes.past + sizes.rows);
  return late_tokens;
}

void ModelFeed::set_mask(std::size_t input, std::int64_t keys) {
  if (std::cmp_less(ones_.get_size(), keys))
    ones_ = Tensor::from_integers(type_of(input), {2 * keys}, std::vector<std::int64_t>(2 * keys, 1));
  network_.inputs().set(input, Tensor(type_of(input), {1, keys}, ones_.data(), std::make_shared<Tensor>(ones_)));
}

void ModelFeed::restore_presets() {
  const std::vector<graph::Port>& inputs = network_.program().graph().inputs;
  for (std::size_t i = network_.program().declared_inputs().size(); i < inputs.size(); ++i)
    network_.inputs().set(i, inputs[i].preset);
  set_integers(first_position_, {1}, {-1});
}

}  // namespace nibble::llm
