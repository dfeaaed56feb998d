#pragma once

#include "graph/primitives/copies.hpp"

namespace nibble::graph {

/// The positions that a slice takes along one axis.
struct AxisRange {
  std::int64_t start = 0;
  std::int64_t step = 1;
  /// If this is `dynamic`, only `whole` means anything.
  std::int64_t count = dynamic;
  /// It takes the whole axis in order, whatever its size.
  bool whole = false;
};

/// Takes a range along each axis of its first input.
struct SlicePrimitive : CopyPrimitive {
  struct Cut {
    std::vector<AxisRange> ranges;
    Shape shape;
  };
  /// None if not even the axes are known yet.
  virtual std::optional<Cut> cut(Operands in) const = 0;

  std::optional<Shape> output_shape(Operands in) const override;
  std::vector<selector::Region> regions(Operands in, const Shape& out) const override;
};

/// Inputs: the data, starts, stops, steps, and optionally the axes. The rules are Python's.
struct Slice final : SlicePrimitive {
  std::string_view name() const override { return "slice"; }
  std::optional<Cut> cut(Operands in) const override;
};

/// The data with a slice of it replaced. Inputs: the data, the new elements, and then as for Slice.
struct SliceScatter final : CopyPrimitive {
  std::string_view name() const override { return "slice_scatter"; }
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input < 2 ? Use::data : Use::host_value; }
  std::vector<selector::Region> regions(Operands in, const Shape& out) const override;
};

/// Inputs: the data, begins, ends, and optionally strides. A mask marks the entries that are open, add an axis, pick
/// one position and drop the axis, or stand for all remaining axes.
struct StridedSlice final : SlicePrimitive {
  struct Masks {
    std::vector<std::int64_t> begin, end, new_axis, shrink_axis, ellipsis;
  };

  explicit StridedSlice(Masks masks) : masks(std::move(masks)) {}
  std::string_view name() const override { return "strided_slice"; }
  std::optional<Cut> cut(Operands in) const override;

  Masks masks;
};

/// The lengths of a split's parts, of which one may be -1 for the rest.
struct SplitLengths {
  explicit SplitLengths(std::vector<std::int64_t> lengths);

  /// Where each part starts and the last ends, if the rest is empty.
  std::vector<std::int64_t> starts{0};
  std::optional<std::size_t> rest;
};

/// One of the `parts` of a split. Inputs: the data, the axis, and unless the parts are equal their lengths (one may be
/// -1).
struct SplitPart final : SlicePrimitive {
  SplitPart(std::size_t part, std::size_t parts, std::shared_ptr<const SplitLengths> fixed = nullptr)
      : part(part), parts(parts), fixed(std::move(fixed)) {}
  std::string_view name() const override { return "split"; }
  std::string details() const override { return fmt::format("part {} of {}", part + 1, parts); }
  std::optional<Cut> cut(Operands in) const override;

  std::size_t part, parts;
  /// Stands in for the third input.
  std::shared_ptr<const SplitLengths> fixed;
};

}  // namespace nibble::graph
