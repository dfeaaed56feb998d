#include "tools/bench/language.hpp"

#include <algorithm>
#include <cstring>

#include "src/plugin/impl.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {

bool is_language_model(const CompiledModel& model) {
  const auto is_ids = [](const PortInfo& port) { return std::ranges::count(port.names, "input_ids") > 0; };
  return model.impl().program->graph().first_position != nullptr && std::ranges::any_of(model.inputs(), is_ids);
}

std::vector<std::int64_t> random_tokens(const CompiledModel& model, std::int64_t count, std::uint64_t seed) {
  return models::Random(seed)
      .tensor(DataType::i64, {count}, 0, static_cast<double>(model.outputs()[0].shape->back() - 1))
      .to_integers();
}

void set_step(InferRequest& request, const Tensor& tokens, std::int64_t past) {
  const std::int64_t batch = tokens.get_shape()[0];
  const std::int64_t count = tokens.get_shape()[1];
  for (const graph::Port& port : request.impl().network.program().declared_inputs()) {
    const auto is = [&](std::string_view name) { return std::ranges::count(port.names, name) > 0; };
    Tensor input(port.type, is("beam_idx") ? Shape{batch} : Shape{batch, is("attention_mask") ? past + count : count});
    for (std::size_t i = 0; i < input.get_size(); ++i) {
      const auto index = static_cast<std::int64_t>(i);
      input.set_integer(i, is("input_ids")      ? tokens.get_integer(i)
                           : is("position_ids") ? past + index % count
                           : is("beam_idx")     ? index
                                                : 1);
    }
    request.set_tensor(port.names[0], input);
  }
}

Tensor forced_logits(const CompiledModel& model, std::span<const std::int64_t> tokens, std::int64_t prompt) {
  InferRequest request = model.create_infer_request();
  return forced_logits(request, tokens, prompt, prompt);
}

Tensor forced_logits(InferRequest& request, std::span<const std::int64_t> tokens, std::int64_t prompt,
                     std::int64_t chunk) {
  graph::Network& network = request.impl().network;
  network.inputs().set(network.program().input_of(*network.program().graph().first_position),
                       Tensor::from_integers(DataType::i64, {1}, std::array<std::int64_t, 1>{-1}));
  Tensor all(DataType::f32,
             {std::ssize(tokens) - prompt + 1, network.program().graph().outputs[0].node->shape->back()});
  std::byte* next = all.data();
  for (std::int64_t past = 0; past < std::ssize(tokens);) {
    const std::int64_t count = std::clamp<std::int64_t>(prompt - past, 1, chunk);
    set_step(request,
             Tensor::from_integers(DataType::i64, {1, count},
                                   tokens.subspan(static_cast<std::size_t>(past), static_cast<std::size_t>(count))),
             past);
    request.infer();
    past += count;
    if (past < prompt) continue;
    const Tensor logits = graph::converted(request.get_output_tensor(0), DataType::f32);
    next = std::copy_n(logits.data(), logits.get_byte_size(), next);
  }
  return all;
}

}  // namespace nibble::bench
