#include "base/elements.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "graph/exec/state.hpp"
#include "src/plugin/settings.hpp"
#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

DataType type_named(const std::string& name) {
  const auto type = parse_data_type(name);
  if (!type || is_packed(*type)) fail("a tensor cannot have type '{}'", name);
  return *type;
}

template <class T>
void read(nb::handle value, T& field) {
  field = nb::cast<T>(value);
}

}  // namespace

Tensor to_tensor(nb::handle given, const std::optional<std::string>& type) {
  const PythonCall in_numpy;
  const nb::object asarray = nb::module_::import_("numpy").attr("asarray");
  const nb::object dtype = asarray(given).attr("dtype");
  const auto kind = nb::cast<std::string>(dtype.attr("kind"));
  const auto own = kind == "b" ? DataType::boolean
                               : parse_data_type(kind + std::to_string(8 * nb::cast<int>(dtype.attr("itemsize"))));
  if (!own) fail("a tensor cannot hold NumPy's {}", nb::str(dtype).c_str());
  const auto array = nb::cast<nb::ndarray<nb::ro, nb::c_contig>>(asarray(given, dtype.attr("newbyteorder")("="), "C"));
  const Tensor view(*own, Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()), const_cast<void*>(array.data()));
  return type && type_named(*type) != *own ? graph::converted(view, type_named(*type)) : view.clone();
}

nb::object to_array(const Tensor& tensor) {
  const DataType type = tensor.get_element_type();
  if (type == DataType::bf16) return to_array(graph::converted(tensor, DataType::f32));
  const PythonCall in_numpy;
  using enum nb::dlpack::dtype_code;
  const auto code = type == DataType::boolean ? Bool : is_floating(type) ? Float : is_signed_integer(type) ? Int : UInt;
  const std::vector<std::size_t> shape(tensor.get_shape().begin(), tensor.get_shape().end());
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  return nb::ndarray<nb::numpy>(tensor.data(), shape.size(), shape.data(), owner, nullptr,
                                {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bit_width(type)), 1})
      .cast();
}

nb::str to_text(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

std::shared_ptr<nb::callable> shared(nb::callable function) {
  return {new nb::callable(std::move(function)), [](nb::callable* held) {
            try {
              const Callback callback;
              const nb::gil_scoped_acquire acquired;
              delete held;
            } catch (const Cancelled&) {
              // The process ends, and Python can no longer be entered.
            }
          }};
}

Options to_options(const nb::dict& given) {
  Options options;
  const auto text = [](nb::handle value) { return nb::cast<std::string>(value); };
  const auto list = [&](nb::handle value) {
    return nb::isinstance<nb::str>(value) ? std::vector{text(value)} : nb::cast<std::vector<std::string>>(value);
  };
  const std::map<std::string, std::function<void(nb::handle)>> fields{
      {"precision", [&](nb::handle value) { options.precision = parse_precision(text(value)); }},
      {"fusion", [&](nb::handle value) { read(value, options.fusion); }},
      {"profiling", [&](nb::handle value) { read(value, options.profiling); }},
      {"small_copies", [&](nb::handle value) { options.small_copies = parse_small_copies(text(value)); }},
      {"small_copy_limit", [&](nb::handle value) { read(value, options.small_copy_limit); }},
      {"kv_cache_tokens", [&](nb::handle value) { read(value, options.kv_cache_tokens); }},
      {"kv_cache_type", [&](nb::handle value) { options.kv_cache_type = parse_kv_cache_type(text(value)); }},
      {"cache_dir", [&](nb::handle value) { read(value, options.cache_dir); }},
      {"force_kernel", [&](nb::handle value) { options.force_kernel = list(value); }},
      {"force_layout", [&](nb::handle value) { read(value, options.force_layout); }},
      {"device_caps", [&](nb::handle value) { read(value, options.device_caps); }},
      {"dump_selection", [&](nb::handle value) { read(value, options.dump_selection); }},
      {"dump_dir", [&](nb::handle value) { read(value, options.dump_dir); }},
      {"dump_tensors", [&](nb::handle value) { options.dump_tensors = list(value); }},
      {"progress",
       [&](nb::handle value) {
         options.progress = [report = shared(nb::cast<nb::callable>(value))](std::string_view stage, std::size_t done,
                                                                             std::size_t total) {
           const Callback callback;
           const nb::gil_scoped_acquire acquired;
           (*report)(stage, done, total);
         };
       }},
  };
  for (const auto& [key, value] : given) {
    const std::string name = nb::str(key).c_str();
    const auto field = fields.find(lower_case(name));
    if (field == fields.end()) {
      std::vector<std::string> known;
      for (const auto& entry : fields) known.push_back(entry.first);
      fail("there is no option '{}'; the options are {}", name, join(known));
    }
    try {
      if (!value.is_none()) field->second(value);
    } catch (const nb::cast_error&) {
      fail("the option {} cannot be {}", name, nb::repr(value).c_str());
    }
  }
  return options;
}

}  // namespace nibble::python
