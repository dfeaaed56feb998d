#include "tools/models/delta_writer.hpp"

#include <cmath>

namespace nibble::models {

using Port = IrBuilder::Port;
using enum DataType;

Port DeltaWriter::rms_norm(Port x, std::int64_t width, std::size_t rank) {
  const Port mean = reduce("ReduceMean", ir_.op("Power", {x, ir_.scalar(2, f32, rank)}), -1, true);
  const Port root = ir_.op("Sqrt", {ir_.op("Add", {mean, ir_.scalar(a_.epsilon, f32, rank)})});
  Shape shape(rank, 1);
  shape.back() = width;
  const Port normalised = ir_.op("Multiply", {x, ir_.op("Divide", {ir_.scalar(1, f32, rank), root})});
  return ir_.op("Multiply", {weights_.uniform(f32, shape, 0.7, 1.3), normalised});
}

Port DeltaWriter::split(Port x, const Shape& widths) {
  return ir_.op("VariadicSplit", {x, index(-1), list(widths)}, {}, static_cast<int>(widths.size()));
}

DeltaWriter::Projections DeltaWriter::project(Port x) {
  const DeltaNet& d = a_.delta;
  const auto to = [&](std::int64_t width, const std::string& name) {
    return linear(x, {width}, a_.hidden, 1, false, "in_proj_" + name);
  };
  const std::int64_t keys = d.key_heads * d.key_dim;
  const std::int64_t values = d.heads * d.value_dim;
  if (!d.grouped_projections)
    return {to(2 * keys + values, "qkv"), to(values, "z"), to(d.heads, "b"), to(d.heads, "a")};
  const auto grouped = [&](Port y) { return reshape(y, list({0, 0, d.key_heads, -1}), true); };
  const auto flat = [&](Port y) { return reshape(y, list({0, 0, -1}), true); };
  const std::int64_t group = d.heads / d.key_heads;
  const Port q = split(grouped(to(2 * keys + 2 * values, "qkvz")),
                       {d.key_dim, d.key_dim, group * d.value_dim, group * d.value_dim});
  const Port b = split(grouped(to(2 * d.heads, "ba")), {group, group});
  return {concat({flat(q), flat(q.next(1)), flat(q.next(2))}, -1), q.next(3), flat(b), flat(b.next())};
}

Port DeltaWriter::read(const std::string& name, const Shape& sizes, Port x, Port beams) {
  const Port zeros = ir_.op("Broadcast", {ir_.scalar(0), concat({gather(shape_of(x), list({0})), list(sizes)})});
  const IrBuilder::Attributes variable{{"variable_id", prefix_ + name},
                                       {"variable_type", "f32"},
                                       {"variable_shape", fmt::format("?,{}", fmt::join(sizes, ","))}};
  return gather(ir_.op("ReadValue", {zeros}, variable), beams);
}

Port DeltaWriter::convolve(Port x, Port beams) {
  const DeltaNet& d = a_.delta;
  const std::int64_t channels = 2 * d.key_heads * d.key_dim + d.heads * d.value_dim;
  const auto swapped = [&](Port y) { return ir_.op("Transpose", {y, list({0, 2, 1})}); };
  const Port all = concat({read("conv", {channels, d.taps}, x, beams), swapped(x)}, -1);
  assign("conv", slice(all, 2, -d.taps, to_the_end));
  const Port sums = ir_.named(ir_.op("GroupConvolution", {all, weights_.uniform(f32, {channels, 1, 1, d.taps}, -1, 1)}),
                              prefix_ + "conv1d");
  const Port start = ir_.op("Multiply", {gather(shape_of(x), list({1})), list({-1})});
  return swapped(ir_.op("Swish", {ir_.op("Slice", {sums, start, list({to_the_end}), list({1}), list({2})})}));
}

/// Queries or keys, repeated for each of their heads of values and scaled to unit length.
Port DeltaWriter::unit_heads(Port x) {
  const DeltaNet& d = a_.delta;
  std::vector<std::int64_t> repeated;
  while (std::ssize(repeated) < d.heads) repeated.push_back(std::ssize(repeated) / (d.heads / d.key_heads));
  const Port heads = ir_.op("Gather", {reshape(x, list({0, 0, -1, d.key_dim}), true), list(repeated), index(2)});
  const Port squares = reduce("ReduceSum", ir_.op("Multiply", {heads, heads}), -1, true);
  const Port length = ir_.op("Sqrt", {ir_.op("Add", {squares, ir_.scalar(1e-6, f32, 4)})});
  return swap_heads(ir_.op("Multiply", {heads, ir_.op("Divide", {ir_.scalar(1, f32, 4), length})}));
}

/// Takes the turn, q, k, v, the decay's logarithm, the update's strength, the state and the results.
std::vector<Port> DeltaWriter::one_token(const std::vector<Port>& in) {
  const auto vector = [&](std::size_t i) { return ir_.op("Squeeze", {in[i], index(2)}); };
  const auto column = [&](Port x) { return unsqueeze(x, {-1}); };
  const auto times = [&](Port a, Port b) { return ir_.op("Multiply", {a, b}); };
  const Port decayed = times(in[6], column(ir_.op("Exp", {in[4]})));
  const Port recalled = reduce("ReduceSum", times(decayed, column(vector(2))), -2, false);
  const Port update = times(ir_.op("Subtract", {vector(3), recalled}), in[5]);
  const Port state = ir_.op("Add", {decayed, times(column(vector(2)), unsqueeze(update, {-2}))});
  const Port result = reduce("ReduceSum", times(state, column(vector(1))), -2, true);
  return {state, ir_.op("ScatterUpdate", {in[7], unsqueeze(in[0], {0}), result, index(2)})};
}

Port DeltaWriter::delta_net(Port x, Port beams) {
  const DeltaNet& d = a_.delta;
  const Projections given = project(x);
  const Port qkv = split(convolve(given.qkv, beams), {d.key_heads * d.key_dim, d.key_heads * d.key_dim, -1});
  const Port q = ir_.op("Divide", {unit_heads(qkv), ir_.scalar(std::sqrt(d.key_dim))});
  const Port v = swap_heads(reshape(qkv.next(2), list({0, 0, -1, d.value_dim}), true));
  const auto by_head = [&](Port y) { return ir_.op("Transpose", {y, list({0, 2, 1})}); };
  const Port steps = ir_.op("SoftPlus", {ir_.op("Add", {given.a, weights_.uniform(f32, {1, 1, d.heads}, -1, 1)})});
  const Port decay = by_head(ir_.op("Multiply", {weights_.uniform(f32, {1, 1, d.heads}, -0.1, -0.01), steps}));
  const Port state = read("ssm", {d.heads, d.key_dim, d.value_dim}, x, beams);
  const Port last = ir_.named(ir_.loop(ir_.convert(size_of(x, 1), i32),
                                       {q, unit_heads(qkv.next()), v, decay, by_head(ir_.op("Sigmoid", {given.b}))}, 2,
                                       {state, ir_.op("Broadcast", {ir_.scalar(0), shape_of(v)})},
                                       [this](const std::vector<Port>& in) { return one_token(in); }),
                              prefix_ + "delta_rule");

  const Port both = concat({reshape(last.next(), list({-1})), reshape(last, list({-1}))});
  const Port count = reduce("ReduceProd", shape_of(v), 0, true);
  const auto part = [&](Port start, Port stop, Port like) {
    return reshape(ir_.op("Slice", {both, start, stop, list({1}), list({0})}), shape_of(like));
  };
  assign("ssm", part(count, list({to_the_end}), state));
  const auto heads = [&](Port y) { return reshape(y, list({-1, d.value_dim})); };
  const Port gated = ir_.op("Multiply", {rms_norm(heads(swap_heads(part(list({0}), count, v))), d.value_dim, 2),
                                         ir_.op("Swish", {heads(given.z)})});
  const Port rows = reshape(gated, concat({gather(shape_of(x), list({0, 1})), list({-1})}));
  return linear(rows, {a_.hidden}, d.heads * d.value_dim, 0.5, false, "out_proj");
}

}  // namespace nibble::models
