#include "graph/primitives/slices.hpp"

#include <algorithm>

#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t far = std::numeric_limits<std::int64_t>::max();

AxisRange whole_axis(std::int64_t size) { return {0, 1, size, true}; }

AxisRange python_range(std::int64_t size, std::int64_t start, std::int64_t stop, std::int64_t step) {
  if (step == 0) fail("a step cannot be 0");
  if (start == 0 && step == 1 && stop == far) return whole_axis(size);
  if (size == dynamic || start == unknown || stop == unknown || step == unknown) return {};
  step = std::clamp(step, -size - 1, size + 1);
  const auto clamp = [&](std::int64_t position) {
    return std::clamp(position < 0 ? position + size : position, step > 0 ? std::int64_t{0} : -1,
                      step > 0 ? size : size - 1);
  };
  const std::int64_t distance = step > 0 ? clamp(stop) - clamp(start) : clamp(start) - clamp(stop);
  const std::int64_t count = distance <= 0 ? 0 : (distance - 1) / std::abs(step) + 1;
  return {clamp(start), count > 1 ? step : 1, count, count == size && (step == 1 || size <= 1)};
}

SlicePrimitive::Cut keeping_rank(std::vector<AxisRange> ranges) {
  Shape shape;
  for (const AxisRange& range : ranges) shape.push_back(range.count);
  return {std::move(ranges), std::move(shape)};
}

std::vector<AxisRange> whole_axes(const Shape& shape) {
  std::vector<AxisRange> ranges;
  for (const std::int64_t size : shape) ranges.push_back(whole_axis(size));
  return ranges;
}

bool marked(const std::vector<std::int64_t>& mask, std::size_t entry) {
  return entry < mask.size() && mask[entry] != 0;
}

}  // namespace

std::optional<Shape> SlicePrimitive::output_shape(Operands in) const {
  auto found = cut(in);
  return found ? std::optional(std::move(found->shape)) : std::nullopt;
}

std::vector<selector::Region> SlicePrimitive::regions(Operands in, const Shape& /*out*/) const {
  selector::View from = selector::dense_view(in[0].shape);
  const Cut found = keeping_rank(cut(in)->ranges);
  for (std::size_t axis = 0; axis < found.ranges.size(); ++axis) {
    from.start += found.ranges[axis].start * from.strides[axis];
    from.strides[axis] *= found.ranges[axis].step;
  }
  return {{0, found.shape, selector::dense_view(found.shape), from}};
}

std::optional<SlicePrimitive::Cut> Slice::cut(Operands in) const {
  const auto starts = in[1].partial_integers();
  const auto stops = in[2].partial_integers();
  const auto steps = in[3].partial_integers();
  const auto axes = in.size() > 4 ? in[4].integers() : std::nullopt;
  if (!starts || !stops || !steps || (in.size() > 4 && !axes))
    return keeping_rank(std::vector<AxisRange>(in[0].shape.size()));
  if (stops->size() != starts->size() || steps->size() != starts->size() || (axes && axes->size() != starts->size())) {
    fail("its starts, stops, steps and axes differ in length");
  }
  std::vector<AxisRange> ranges = whole_axes(in[0].shape);
  for (std::size_t i = 0; i < starts->size(); ++i) {
    const std::size_t axis = normalise_axis(axes ? (*axes)[i] : static_cast<std::int64_t>(i), in[0].rank());
    ranges[axis] = python_range(in[0].shape[axis], (*starts)[i], (*stops)[i], (*steps)[i]);
  }
  return keeping_rank(ranges);
}

std::optional<Shape> SliceScatter::output_shape(Operands in) const {
  require_type(in[1], in[0].type, "the updates");
  return in[0].shape;
}

std::vector<selector::Region> SliceScatter::regions(Operands in, const Shape& out) const {
  std::vector<Operand> of_slice(in.begin() + 1, in.end());
  of_slice[0] = in[0];
  const selector::Region slice = Slice().regions(of_slice, out).front();
  if (in[1].shape != slice.shape)
    fail("the updates have shape {}, not {}", to_string(in[1].shape), to_string(slice.shape));
  return {{0, out, selector::dense_view(out), selector::dense_view(out)}, {1, slice.shape, slice.from, slice.to}};
}

std::optional<SlicePrimitive::Cut> StridedSlice::cut(Operands in) const {
  const auto begins = in[1].partial_integers();
  const auto ends = in[2].partial_integers();
  if (!begins || !ends) return std::nullopt;
  const std::size_t entries = begins->size();
  const auto steps = in.size() > 3 ? in[3].partial_integers() : std::vector<std::int64_t>(entries, 1);
  if (!steps) return std::nullopt;
  if (ends->size() != entries || steps->size() != entries) fail("its begins, ends and strides differ in length");

  const Shape& shape = in[0].shape;
  Cut result;
  const auto keep_until = [&](std::size_t axes) {
    while (result.ranges.size() < axes) {
      result.ranges.push_back(whole_axis(shape[result.ranges.size()]));
      result.shape.push_back(result.ranges.back().count);
    }
  };
  for (std::size_t i = 0; i < entries; ++i) {
    if (marked(masks.ellipsis, i)) {
      std::size_t later = 0;
      for (std::size_t j = i + 1; j < entries; ++j) later += marked(masks.new_axis, j) ? 0 : 1;
      keep_until(shape.size() - std::min(later, shape.size()));
    } else if (marked(masks.new_axis, i)) {
      result.shape.push_back(1);
    } else if (result.ranges.size() == shape.size()) {
      fail("it slices more axes than shape {} has", to_string(shape));
    } else if (const std::int64_t size = shape[result.ranges.size()]; marked(masks.shrink_axis, i)) {
      const std::int64_t position = marked(masks.begin, i) ? 0 : (*begins)[i];
      const bool known = size != dynamic && position != unknown;
      if (known && (position < -size || position >= size))
        fail("position {} is outside an axis of size {}", position, size);
      result.ranges.push_back(known ? AxisRange{position < 0 ? position + size : position, 1, 1} : AxisRange{});
    } else {
      const bool forward = (*steps)[i] > 0;
      const std::int64_t start = !marked(masks.begin, i) ? (*begins)[i] : forward ? 0 : far;
      const std::int64_t stop = !marked(masks.end, i) ? (*ends)[i] : forward ? far : -far;
      result.ranges.push_back(python_range(size, start, stop, (*steps)[i]));
      result.shape.push_back(result.ranges.back().count);
    }
  }
  keep_until(shape.size());
  return result;
}

SplitLengths::SplitLengths(std::vector<std::int64_t> lengths) {
  if (const auto found = std::ranges::find(lengths, -1); found != lengths.end()) {
    rest = found - lengths.begin();
    *found = 0;
  }
  for (const std::int64_t length : as_sizes(lengths))
    starts.push_back(std::min(starts.back() + length, max_elements + 1));
}

std::optional<SlicePrimitive::Cut> SplitPart::cut(Operands in) const {
  const std::int64_t given_axis = single_integer(in[1], "the axis");
  if (given_axis == unknown) return keeping_rank(std::vector<AxisRange>(in[0].shape.size()));
  const std::size_t axis = normalise_axis(given_axis, in[0].rank());
  const std::int64_t size = in[0].shape[axis];
  std::vector<AxisRange> ranges = whole_axes(in[0].shape);
  ranges[axis] = {};
  const auto given = in.size() > 2 ? in[2].integers() : std::nullopt;
  if ((in.size() > 2 && !given) || size == dynamic) return keeping_rank(ranges);

  const auto lengths = given ? std::make_shared<const SplitLengths>(*given) : fixed;
  if (lengths && lengths->starts.size() != parts + 1)
    fail("it has {} outputs and {} lengths", parts, lengths->starts.size() - 1);
  const auto start = [&](std::size_t i) {
    if (!lengths) return size / static_cast<std::int64_t>(parts) * static_cast<std::int64_t>(i);
    const bool follows_rest = lengths->rest && i > *lengths->rest;
    return lengths->starts[i] + (follows_rest ? std::max<std::int64_t>(size - lengths->starts.back(), 0) : 0);
  };
  if (start(parts) != size) fail("an axis of size {} cannot be split into these {} parts", size, parts);
  ranges[axis] = python_range(size, start(part), start(part + 1), 1);
  return keeping_rank(ranges);
}

}  // namespace nibble::graph
