#include "kernel_selector/eltwise/eltwise.hpp"

#include "base/elements.hpp"
#include "kernel_selector/walk.hpp"
#include "kernel_selector/weights/format.hpp"

namespace nibble::selector {
namespace {

/// Turns `value`, of whatever C type, into a value of `type`.
std::string convert(std::string_view value, DataType type, bool from_floats) {
  if (is_floating(type)) return fmt::format("(float)({})", value);
  if (type == DataType::boolean) return fmt::format("({}) != 0", value);
  const std::string_view to_integer = !from_floats ? "" : type == DataType::u64 ? "float_to_u64" : "convert_long_sat";
  return fmt::format("(STORED({}))({}({}))", to_string(type), to_integer, value);
}

/// Element `i` of an input.
std::string element_of(std::size_t input, DataType type) {
  if (type == DataType::f8e8m0) return fmt::format("widen_e8m0(input_{}[i])", input);
  if (type == DataType::f8e4m3) return fmt::format("widen_e4m3(input_{}[i])", input);
  if (!is_packed(type)) return fmt::format("LOAD(TYPE_{0}, input_{0}, i)", input);
  return fmt::format("FOUR_BIT_ELEMENT(input_{}, i, ({}))", input, code_table(type));
}

Plan plan(const Eltwise& eltwise, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Walk walk{eltwise.shape, {}};
  for (const Shape& shape : eltwise.shapes) walk.views.push_back(broadcast_view(shape, eltwise.shape));
  for (const PickedInput& pick : eltwise.picks) {
    const Shape& shape = eltwise.shapes[pick.input];
    View& view = walk.views[pick.input];
    view.start = pick.index * element_count(Shape(shape.begin() + static_cast<std::ptrdiff_t>(pick.axis), shape.end()));
    for (std::size_t axis = 0; axis < eltwise.shape.size() - shape.size() + pick.axis; ++axis)
      view.strides[axis] *= pick.size;
  }
  walk = walk.merged();

  Launch launch("eltwise", device, Tier::portable, plain_group_size(device));
  const std::int64_t run = streaming_run(device);
  for (std::size_t i = 0; i < Eltwise::max_inputs; ++i) {
    const bool used = i < eltwise.types.size();
    const DataType type = used ? eltwise.types[i] : DataType::u8;
    launch.defines.type(fmt::format("TYPE_{}", i), is_packed(type) ? DataType::u8 : type);
    launch.defines.text(fmt::format("READ_{}(i)", i), element_of(i, type));
    launch.defines.integer(fmt::format("MOVES_{}", i), used && run > 1 ? walk.views[i].strides.back() : 0);
    launch.args.push_back(used ? Arg::input(i) : Arg::none());
  }
  launch.defines.type("OUTPUT_TYPE", eltwise.steps.back().type).text("STEPS", statements(eltwise));
  launch.args.push_back(Arg::output());
  launch.args.push_back(bind_walk(launch, walk, run));
  return {{launch}};
}

const Kernel<Eltwise> eltwise_ref{"eltwise", accept_all<Priority::general>, plan};

}  // namespace

std::string statements(const Eltwise& eltwise) {
  std::vector<DataType> types = eltwise.types;
  std::string code;
  for (std::size_t i = 0; i < types.size(); ++i)
    code += fmt::format("const {0} v{1} = INPUT({1}); ", number_type(types[i]), i);
  for (const Step& step : eltwise.steps) {
    const DataType operand = types[step.operands.back()];
    const bool floats = computes_in_floats(*step.operation, operand);
    code += fmt::format("{} v{}; {{ ", number_type(step.type), types.size());
    if (!floats) code += fmt::format("const bool is_signed = {}; ", operand != DataType::u64);
    for (std::size_t i = 0; i < step.operands.size(); ++i) {
      code += fmt::format("const {} {} = v{}; ", floats ? "float" : number_type(operand), "abc"[i], step.operands[i]);
    }
    std::string value(floats ? step.operation->float_code : step.operation->integer_code);
    if (rounds_result(*step.operation, operand)) value = fmt::format("rint((float)({}))", value);
    code += fmt::format("v{} = {}; }} ", types.size(), convert(value, step.type, floats));
    types.push_back(step.type);
  }
  return code + fmt::format("const {} result = v{}", number_type(types.back()), types.size() - 1);
}

KernelList<Eltwise> kernels(const Eltwise& /*params*/) {
  static const std::array list{&eltwise_ref};
  return list;
}

}  // namespace nibble::selector
