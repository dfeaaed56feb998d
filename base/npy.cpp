#include "base/npy.hpp"

#include <algorithm>
#include <cstring>

#include "base/elements.hpp"
#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace nibble {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

/// The text that follows `key` and its colon in the header's dictionary.
std::string_view after_key(std::string_view header, std::string_view key) {
  const std::size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) fail("its header has no '{}'", key);
  return trim(header.substr(colon + 1));
}

/// NumPy's code for a type without the byte order, such as "f4"; empty if it has none.
std::string type_code(DataType type) {
  if (type == DataType::boolean) return "b1";
  if (type == DataType::bf16 || is_packed(type)) return {};
  return fmt::format("{}{}", to_string(type)[0], bit_width(type) / 8);
}

DataType parse_type(std::string_view code) {
  for (auto i = static_cast<int>(DataType::f64); i >= 0; --i) {
    if (!code.empty() && type_code(static_cast<DataType>(i)) == code) return static_cast<DataType>(i);
  }
  fail("its dtype '{}' is not a boolean, integer or floating-point type", code);
}

Shape parse_shape(std::string_view text) {
  const std::size_t close = text.find(')');
  if (!text.starts_with('(') || close == std::string_view::npos) fail("its shape is not a tuple");
  std::string sizes(trim(text.substr(1, close - 1)));
  std::erase(sizes, 'L');  // Python 2 marked long integers.
  if (sizes.ends_with(',')) sizes.pop_back();
  Shape shape = parse_integers(sizes, "its shape");
  if (shape.size() > 64 || !is_static(shape)) fail("its shape ({}) is not valid", sizes.substr(0, 80));
  return shape;
}

void copy_from_fortran_order(std::string_view source, const Tensor& tensor, std::size_t width) {
  const Shape& shape = tensor.get_shape();
  for (std::size_t i = 0; i < tensor.get_size(); ++i) {
    std::size_t rest = i;
    std::size_t position = 0;
    for (const std::int64_t size : shape) {
      position = position * static_cast<std::size_t>(size) + rest % static_cast<std::size_t>(size);
      rest /= static_cast<std::size_t>(size);
    }
    std::memcpy(tensor.data() + position * width, &source[i * width], width);
  }
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  if (!bytes.starts_with(magic) || bytes.size() < 12) fail("it is not a NumPy .npy file");
  const auto byte = [&](std::size_t i) { return std::size_t{static_cast<unsigned char>(bytes[i])}; };
  if (byte(6) < 1 || byte(6) > 3) fail("its format version {} is not 1, 2 or 3", byte(6));
  const std::size_t start = byte(6) == 1 ? 10 : 12;
  const std::size_t length = byte(8) | byte(9) << 8 | (start == 12 ? byte(10) << 16 | byte(11) << 24 : 0);
  if (length > bytes.size() - start) fail("it is cut short inside its header");
  const std::string_view header = bytes.substr(start, length);
  const std::string_view payload = bytes.substr(start + length);

  std::string_view code = after_key(header, "descr");
  if (code.size() < 2 || (code[0] != '\'' && code[0] != '"')) fail("its dtype is structured");
  code = code.substr(1, code.find(code[0], 1) - 1);
  const bool big_endian = code.starts_with('>');
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  const DataType type = parse_type(code);
  const Shape shape = parse_shape(after_key(header, "shape"));
  const std::size_t needed = byte_size(type, shape);
  if (payload.size() < needed) {
    fail("it is cut short: {} {} needs {} bytes and it has {}", to_string(type), to_string(shape), needed,
         payload.size());
  }

  Tensor tensor(type, shape);
  const auto width = static_cast<std::size_t>(bit_width(type) / 8);
  if (after_key(header, "fortran_order").starts_with("True")) {
    copy_from_fortran_order(payload, tensor, width);
  } else {
    std::memcpy(tensor.data(), payload.data(), needed);
  }
  for (std::size_t at = 0; big_endian && at < needed; at += width) {
    std::reverse(tensor.data() + at, tensor.data() + at + width);
  }
  return tensor;
}

Tensor read_npy(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return parse_npy(file.bytes());
  } catch (const Error& error) {
    fail("cannot read {}: {}", path.string(), error.what());
  }
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const std::string code = type_code(tensor.get_element_type());
  if (code.empty()) return write_npy(path, Tensor::from_floats(DataType::f32, tensor.get_shape(), tensor.to_floats()));
  std::string sizes;
  for (const std::int64_t size : tensor.get_shape()) sizes += fmt::format("{}, ", size);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   code.ends_with('1') ? '|' : '<', code, sizes);
  header.append(63 - (10 + header.size()) % 64, ' ').push_back('\n');
  std::string bytes(magic);
  bytes += {'\1', '\0', static_cast<char>(header.size() & 255), static_cast<char>(header.size() >> 8)};
  write_file(path, bytes.append(header).append(tensor.data<char>(), tensor.get_byte_size()));
}

}  // namespace nibble
