#include "src/ranks/own_experts.hpp"

#include "graph/exec/fallback.hpp"
#include "src/ranks/row_exchange.hpp"

namespace nibble::ranks {

using graph::RemoteExperts;
using From = RemoteExperts::Step::Link::From;

OwnExperts::OwnExperts(const graph::Program& program, ocl::Stream& stream) : program_(program), launcher_(stream) {
  for (const graph::Node* node : program.nodes()) {
    const auto* remote = node->as<RemoteExperts>();
    if (remote == nullptr) continue;
    nodes_[remote->layer] = node;
    rows_.resize(std::max(rows_.size(), remote->steps.size() + 1));
  }
}

const RemoteExperts& OwnExperts::layer(std::int64_t layer) const { return *nodes_.at(layer)->as<RemoteExperts>(); }

std::int64_t OwnExperts::byte_size() const {
  std::size_t bytes = 0;
  for (const auto& [layer, node] : nodes_) {
    for (const std::size_t i : this->layer(layer).shares) bytes += program_.constant(*node->inputs[i].node).size();
  }
  return static_cast<std::int64_t>(bytes);
}

OwnExperts::Products OwnExperts::bind(const graph::Node& node, std::int64_t rows) {
  const RemoteExperts& remote = *node.as<RemoteExperts>();
  const graph::SelectionContext context = program_.context_for({});
  Products result;
  const auto need = [&](ocl::Buffer& buffer, std::size_t bytes) {
    result.needs.emplace_back(&buffer, bytes);
    return &buffer;
  };
  using Known = std::pair<graph::Operand, const ocl::Buffer*>;
  const auto rows_in = [&](ocl::Buffer& buffer, const Shape& shape) {
    return Known({&remote, DataType::f32, shape}, need(buffer, nibble::byte_size(DataType::f32, shape)));
  };
  // Each row is a token with one expert.
  std::vector<Known> inputs{rows_in(rows_[0], {rows, remote.input_width}),
                            {{&remote, DataType::i32, {rows, 1}}, &experts_}};
  const std::vector<graph::Operand> held = node.operands();
  while (inputs.size() < held.size())
    inputs.push_back({held[inputs.size()], &program_.constant(*node.inputs[inputs.size()].node)});

  std::vector<Known> outputs;
  for (const RemoteExperts::Step& step : remote.steps) {
    std::vector<graph::Operand> in;
    ocl::Bindings bindings;
    for (const auto [from, index] : step.inputs) {
      const auto [operand, buffer] = from == From::nothing ? Known() : (from == From::input ? inputs : outputs)[index];
      in.push_back(operand);
      bindings.inputs.push_back(buffer);
    }
    const Shape shape = *step.primitive->output_shape(in);
    outputs.push_back(rows_in(rows_[outputs.size() + 1], shape));
    bindings.outputs = {outputs.back().second};

    selector::Selection selection = step.primitive->select(in, shape, context);
    const selector::Plan plan = graph::build_winner(selection, launcher_.stream().runtime());
    scratch_.resize(std::max(scratch_.size(), plan.scratch_bytes.size()));
    for (const std::int64_t bytes : plan.scratch_bytes)
      bindings.scratch.push_back(need(scratch_[bindings.scratch.size()], static_cast<std::size_t>(bytes)));
    for (const selector::Item& item : plan.items) result.commands.push_back(launcher_.bind(item, bindings));
  }
  return result;
}

const ocl::Buffer& OwnExperts::prepare(std::int64_t layer, std::int64_t rows) {
  auto found = bound_.find({layer, rows});
  if (found == bound_.end()) found = bound_.emplace(std::pair(layer, rows), bind(*nodes_.at(layer), rows)).first;
  for (const auto& [buffer, bytes] : found->second.needs) launcher_.stream().runtime().reserve(*buffer, bytes);
  return rows_.front();
}

const ocl::Buffer& OwnExperts::run(std::int64_t layer, std::span<const std::int32_t> experts) {
  upload_numbers(launcher_.stream(), experts, experts_);
  for (graph::Command& command : bound_.at({layer, std::ssize(experts)}).commands)
    command.enqueue(launcher_.stream().queue());
  return rows_[this->layer(layer).steps.size()];
}

}  // namespace nibble::ranks
