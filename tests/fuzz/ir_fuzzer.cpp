// Reads a model, rewrites it, and selects and plans its kernels. An input is the XML, a zero byte, and the weights.
#include <algorithm>
#include <cstring>
#include <random>

#include "graph/exec/forecast.hpp"
#include "graph/exec/report.hpp"
#include "src/ir/layer.hpp"
#include "src/ir/reader.hpp"
#include "src/plugin/settings.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

using namespace nibble;

constexpr std::array<std::int64_t, 16> numbers{
    0, 1, 2, 3, 4, 7, -1, -2, 64, 65537, 1 << 28, INT32_MAX, INT32_MIN, std::int64_t{1} << 47, INT64_MAX, INT64_MIN};

/// Changes one attribute's value or one number of the weights. Changing bytes at random mostly just breaks the XML.
void mutate(std::string& input, std::minstd_rand& random) {
  const auto pick = [&](const auto& all) -> const auto& { return all[random() % all.size()]; };
  const std::size_t xml_size = std::min(input.find('\0'), input.size());
  if (const std::size_t words = (input.size() - xml_size) / 8; words > 1 && random() % 3 == 0) {
    // Most integer constants lie at the end.
    std::memcpy(input.data() + input.size() - 8 * (1 + random() % std::min<std::size_t>(words - 1, 24)), &pick(numbers),
                8);
    return;
  }
  const char* key =
      pick(std::array{"=\"", "=\"", " type=\"", "shape=\"", "element_type=\"", "from-layer=\"", "<data "});
  const std::size_t found = input.find(key, random() % (xml_size + 1));
  const std::size_t start = input.find('"', found) + 1;
  const std::size_t end = input.find('"', start);
  if (found >= xml_size || start == 0 || end >= xml_size) return;
  std::string value;
  if (std::string_view(key) == " type=\"") {
    value = pick(pick(ir::families()).importers).type;
  } else if (std::string_view(key) == "element_type=\"") {
    value = pick(detail::data_types).name;
  } else {
    for (auto count =
             std::ranges::count(input.substr(start, end - start), ',') + (random() % 4 == 0 ? random() % 3 : 1);
         count > 0; --count)
      value += std::to_string(random() % 3 == 0 ? pick(numbers) : static_cast<std::int64_t>(random() % 8)) +
               (count > 1 ? "," : "");
  }
  input.replace(start, end - start, value);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  std::string input(reinterpret_cast<const char*>(data), size);
  mutate(input, random);
  if (random() % 8 == 0 || input.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(input, data);
  return input.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view xml = input.substr(0, input.find('\0'));
  const std::string_view rest = input.substr(std::min(xml.size() + 1, size));
  const Tensor weights(DataType::u8, {std::ssize(rest)}, const_cast<char*>(rest.data()));
  Options options;
  options.cache_dir = "none";
  selector::DeviceCaps device;
  device.gpu = size % 2 == 0;
  device.onednn = size % 3 == 0;
  try {
    graph::Program program(ir::parse_model(xml, weights, "weights"), device, complete(options));
    std::map<std::string, Shape> shapes;
    for (const graph::Port& port : program.graph().inputs) {
      Shape& shape = shapes[port.names[0]] = port.node->shape.value_or(Shape{2, 3, 6, 6});
      std::ranges::replace(shape, dynamic, static_cast<std::int64_t>(size % 7));
    }
    program.assume_shapes(shapes);
    graph::to_json(graph::report_nodes(graph::forecast(program)));
  } catch (const Error&) {
    // A refusal is a right answer.
  }
  return 0;
}
