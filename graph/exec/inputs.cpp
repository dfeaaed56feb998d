#include "graph/exec/inputs.hpp"

#include "base/fail.hpp"
#include "graph/exec/state.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {

Inputs::Inputs(const Program& program, ocl::Stream& stream)
    : program_(program), stream_(stream), entries_(program.graph().inputs.size()) {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (const Tensor& preset = program.graph().inputs[i].preset) set(i, preset);
  }
}

void Inputs::set(std::size_t input, const Tensor& tensor) {
  const Port& port = program_.graph().inputs[input];
  if (!tensor) fail("input '{}' was given a tensor that holds nothing", port.names[0]);
  if (tensor.get_element_type() != port.type) {
    fail("input '{}' must have type {}, not {}", port.names[0], to_string(port.type),
         to_string(tensor.get_element_type()));
  }
  check_input_shape(port.names[0], tensor.get_shape(), port.node->shape);
  Entry& entry = entries_[input];
  entry = {tensor, tensor.get_shape(), entry.lent ? ocl::Buffer{} : entry.buffer};
}

void Inputs::lend(std::size_t input, const ocl::Buffer& buffer, const Shape& shape) {
  const Port& port = program_.graph().inputs[input];
  Entry& entry = entries_[input] = {{}, shape, buffer, true};
  if (!program_.placement(*port.node).host) return;
  entry.tensor = Tensor(port.type, shape);
  stream_.download(buffer, entry.tensor);
}

void Inputs::append_to(Signature& signature) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Port& port = program_.graph().inputs[i];
    const Entry& entry = entries_[i];
    if (!entry.shape) fail("input '{}' was not given", port.names[0]);
    // Such as an attention mask that only marks padding, which grows with every token.
    if (port.node->users.empty()) continue;
    append_to_key(signature, *entry.shape, program_.placement(*port.node).host ? entry.tensor : Tensor{});
  }
}

void Inputs::upload(LargeCopies& copies) {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Node& node = *program_.graph().inputs[i].node;
    Entry& entry = entries_[i];
    if (entry.lent || !program_.placement(node).device) continue;
    const Tensor tensor = converted(entry.tensor, node.types[0]);
    stream_.runtime().reserve(entry.buffer, tensor.get_byte_size());
    copies.upload(tensor, entry.buffer);
  }
}

}  // namespace nibble::graph
