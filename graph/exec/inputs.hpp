#pragma once

#include "graph/exec/large_copies.hpp"
#include "graph/exec/recording.hpp"

namespace nibble::graph {

/// A network's inputs, on the host and on the device. An input keeps its value until it is given another.
class Inputs {
 public:
  Inputs(const Program& program, ocl::Stream& stream);

  /// Checks its type and shape. Its elements are read at each inference.
  void set(std::size_t input, const Tensor& tensor);
  /// Has an input read from a buffer, in the graph's own type. If a shape depends on its elements this waits for them.
  void lend(std::size_t input, const ocl::Buffer& buffer, const Shape& shape);

  /// Empty until it is set, and while it is lent unless the host needs it.
  const Tensor& tensor(std::size_t input) const { return entries_[input].tensor; }
  const Shape& shape(std::size_t input) const { return *entries_[input].shape; }
  /// It stays at one address.
  const ocl::Buffer& buffer(std::size_t input) const { return entries_[input].buffer; }

  /// Adds their shapes, and the elements that shapes depend on. It fails if one was not given.
  void append_to(Signature& signature) const;
  void upload(LargeCopies& copies);

 private:
  struct Entry {
    Tensor tensor;
    std::optional<Shape> shape;
    ocl::Buffer buffer;
    bool lent = false;
  };

  const Program& program_;
  ocl::Stream& stream_;
  std::vector<Entry> entries_;
};

}  // namespace nibble::graph
