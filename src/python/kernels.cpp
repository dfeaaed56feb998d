#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

Reduction reduction_named(const std::string& name) {
  const std::vector<std::string> names{"sum", "mean", "product", "max", "min", "argmax", "argmin"};
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("there is no reduction '{}'; there are {}", name, join(names));
  return static_cast<Reduction>(found - names.begin());
}

}  // namespace

bool stop(Kernels& kernels, std::recursive_mutex& mutex) {
  const std::unique_lock lock(mutex, std::try_to_lock);
  try {
    if (lock) kernels.finish();
  } catch (const Error&) {
    // What failed is no longer running.
  }
  return lock.owns_lock();
}

void bind_kernels(nb::module_& module) {
  nb::class_<DeviceTensor>(module, "DeviceTensor")
      .def_prop_ro("element_type", [](const DeviceTensor& self) { return to_string(self.get_element_type()); })
      .def_prop_ro("shape", &DeviceTensor::get_shape)
      .def("columns", &DeviceTensor::columns, "width"_a);

  using Self = Locked<Kernels>;
  nb::class_<Self>(module, "Kernels")
      .def(
          "__init__",
          [](Self* self, const std::string& device, const nb::kwargs& options) {
            new (self) Self(Kernels(device, to_options(options)));
          },
          "device"_a = "", "options"_a)
      .def(
          "upload",
          [](Self& self, nb::handle array, const std::optional<std::string>& type) {
            return self.use([tensor = to_tensor(array, type)](Kernels& kernels) { return kernels.upload(tensor); });
          },
          "array"_a, "element_type"_a = nb::none())
      .def(
          "download",
          [](Self& self, const DeviceTensor& tensor) { return to_array(locked(&Kernels::download)(self, tensor)); },
          "tensor"_a)
      .def("finish", locked(&Kernels::finish))
      .def("add_rms_norm", locked(&Kernels::add_rms_norm), "x"_a, "residual"_a, "weight"_a, "epsilon"_a,
           "weight_offset"_a = 0.0F)
      .def("rms_norm", locked(&Kernels::rms_norm), "x"_a, "weight"_a, "epsilon"_a, "weight_offset"_a = 0.0F)
      .def(
          "reduce",
          [](Self& self, const DeviceTensor& x, const std::string& reduction, const std::optional<Shape>& axes,
             bool keep_dims) { return locked(&Kernels::reduce)(self, x, reduction_named(reduction), axes, keep_dims); },
          "x"_a, "reduction"_a, "axes"_a = nb::none(), "keep_dims"_a = false)
      .def("top_k", locked(&Kernels::top_k), "x"_a, "k"_a, "axis"_a = -1, "largest"_a = true)
      .def("combine_by_expert", locked(&Kernels::combine_by_expert), "rows"_a, "weights"_a, "experts"_a)
      .def("combine", locked(&Kernels::combine), "rows"_a, "weights"_a, "experts"_a = nb::none())
      .def("last_selection", locked(&Kernels::last_selection));
}

}  // namespace nibble::python
