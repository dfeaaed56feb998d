#include "tests/support/language_model.hpp"

#include "graph/passes/passes.hpp"
#include "src/ir/reader.hpp"

namespace nibble::test {

LanguageModel::LanguageModel(IrBuilder& builder, bool takes_positions)
    : ir(builder),
      ids(ir.parameter("input_ids", i64, "?,?")),
      attention_mask(ir.parameter("attention_mask", i64, "?,?")) {
  if (takes_positions) positions = ir.parameter("position_ids", i64, "?,?");
  beams_ = ir.parameter("beam_idx", i32, "?");
  batch = size(ids, 0);
  tokens = size(ids, 1);
  for (const char* name : {"key", "value"}) caches_[name] = read(name, {1, 0, width});
  past = size(caches_["key"], 2);
  total = op("Add", {past, tokens});
  query = unsqueeze(range(past, total), {0, 1, 3});
  key = unsqueeze(range(integer(0), total), {0, 1, 2});
  present = unsqueeze(ir.convert(attention_mask, boolean), {1, 2});
  if (!takes_positions) positions = unsqueeze(range(past, total), {0});
  embedded = op("Gather", {ir.constant(random_.tensor(f32, {vocabulary, width})), ids, integer(0)});
}

Port LanguageModel::shape(const std::vector<Port>& sizes) {
  std::vector<Port> parts;
  for (const Port one : sizes) parts.push_back(unsqueeze(one, {0}));
  return concat(parts, 0);
}

Port LanguageModel::slice(Port x, Port start, Port stop, std::int64_t axis) {
  return op("Slice", {x, shape({start}), shape({stop}), ir.integers({1}), ir.integers({axis})});
}

Port LanguageModel::reduce(const std::string& type, Port x, const Integers& axes, bool keep) {
  return op(type, {x, ir.integers(axes)}, {{"keep_dims", keep ? "true" : "false"}});
}

Port LanguageModel::all_of(const std::vector<Port>& conditions) {
  Port all = conditions[0];
  for (const Port condition : std::span(conditions).subspan(1)) all = op("BitwiseAnd", {all, condition});
  return all;
}

Port LanguageModel::project(Port x, std::int64_t outputs) {
  return product(ir, x, ir.constant(random_.tensor(f32, {outputs, width}, -0.7, 0.7)));
}

Port LanguageModel::read(const std::string& name, const Integers& sizes) {
  std::string declared = "?";
  for (const std::int64_t one : sizes) declared += one == 0 ? ",?" : "," + std::to_string(one);
  const Port zeros = op("Broadcast", {ir.scalar(0), concat({shape({batch}), ir.integers(sizes)}, 0)});
  const Port value =
      op("ReadValue", {zeros}, {{"variable_id", name}, {"variable_type", "f32"}, {"variable_shape", declared}});
  return op("Gather", {value, beams_, integer(0)});
}

Port LanguageModel::append(const std::string& name, Port rows) {
  const Port all = concat({caches_.at(name), unsqueeze(rows, {1})}, 2);
  assign(name, all);
  return all;
}

Port LanguageModel::attend(Port q, Port k, Port v, Port mask) {
  std::vector inputs{unsqueeze(q, {1}), append("key", k), append("value", v)};
  if (mask.layer >= 0) inputs.push_back(mask);
  const Port heads = ir.named(op("ScaledDotProductAttention", inputs, {{"causal", "false"}}), "attention");
  return op("Squeeze", {heads, ir.integers({1})});
}

Port LanguageModel::layer(Port x, Port mask, Port frequencies) {
  const auto rotated = [&](Port rows) {
    if (frequencies.layer < 0) return rows;
    const Port half = op("Multiply", {real(unsqueeze(positions, {2})), frequencies});
    const Port angles = concat({half, half}, 2);
    const Port turned = concat({op("Negative", {slice(rows, integer(width / 2), integer(width), 2)}),
                                slice(rows, integer(0), integer(width / 2), 2)},
                               2);
    return op("Add", {op("Multiply", {rows, op("Cos", {angles})}), op("Multiply", {turned, op("Sin", {angles})})});
  };
  const Port q = rotated(project(x));
  const Port k = rotated(project(x));
  return op("Add", {x, project(attend(q, k, project(x), mask))});
}

fs::path write_language_model(const ModelBody& body, bool takes_positions) {
  IrBuilder ir(scratch_folder());
  LanguageModel model(ir, takes_positions);
  ir.result(model.project(body(model), LanguageModel::vocabulary), "logits");
  return ir.save();
}

graph::Graph compiled_graph(const fs::path& model, bool fusion) {
  graph::Graph graph = ir::read_model(model);
  const selector::DeviceCaps device = described("nvidia-h200");
  run_passes(graph, {{{device}}, fusion}, [](std::string_view) {});
  return graph;
}

}  // namespace nibble::test
