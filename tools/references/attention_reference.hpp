#pragma once

#include "kernel_selector/attention/attention.hpp"
#include "nibble/tensor.hpp"

namespace nibble::bench {

/// Attention in f64 on the host, from the kernels' own inputs. It reads the step and the pages by itself.
class AttentionReference {
 public:
  using Vector = std::vector<double>;

  AttentionReference(const selector::Attention& attention, std::vector<Tensor> in)
      : a_(attention), in_(std::move(in)) {}

  /// `row` counts the tokens of all entries of the batch.
  Vector output(std::int64_t row, std::int64_t head) const;

 private:
  /// The sequence that a row belongs to.
  struct Sequence {
    std::int64_t first_row, past, keys, table_at, padding_at;
    bool looks_ahead = false;
  };

  double at(selector::Attention::Input input, std::int64_t index) const {
    return in_[input].get_float(static_cast<std::size_t>(index));
  }
  std::int64_t word(std::int64_t index) const;
  Sequence sequence_of(std::int64_t row) const;
  Vector prepared(selector::Attention::Input input, std::int64_t batch, std::int64_t head, std::int64_t token) const;
  Vector key_or_value(bool is_value, const Sequence& sequence, std::int64_t head, std::int64_t key) const;

  selector::Attention a_;
  std::vector<Tensor> in_;
};

}  // namespace nibble::bench
