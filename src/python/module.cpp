#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

template <class Failure>
nb::object add_exception(nb::module_& module, const char* name, nb::handle base) {
  nb::object type = nb::steal(PyErr_NewException((std::string("nibble.") + name).c_str(), base.ptr(), nullptr));
  module.attr(name) = type;
  // The message may quote a name that is not valid UTF-8.
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Failure& failure) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), to_text(failure.what()).ptr());
        }
      },
      type.ptr());
  return type;
}

}  // namespace

void bind_reports(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("id", &DeviceInfo::id)
      .def_ro("name", &DeviceInfo::name)
      .def_ro("tier", &DeviceInfo::tier)
      .def_ro("description", &DeviceInfo::description);
  nb::class_<CandidateReport>(module, "CandidateReport")
      .def_ro("kernel", &CandidateReport::kernel)
      .def_ro("priority", &CandidateReport::priority)
      .def_ro("rejected", &CandidateReport::rejected);
  nb::class_<NodeReport>(module, "NodeReport")
      .def_prop_ro("name", [](const NodeReport& node) { return to_text(node.name); })
      .def_ro("primitive", &NodeReport::primitive)
      .def_ro("details", &NodeReport::details)
      .def_ro("shape", &NodeReport::shape)
      .def_ro("kernel", &NodeReport::kernel)
      .def_ro("weights_layout", &NodeReport::weights_layout)
      .def_ro("knobs", &NodeReport::knobs)
      .def_ro("launches", &NodeReport::launches)
      .def_ro("sources", &NodeReport::sources)
      .def_ro("candidates", &NodeReport::candidates);
  nb::class_<Explanation>(module, "Explanation")
      .def_ro("device", &Explanation::device)
      .def_ro("nodes", &Explanation::nodes)
      .def_prop_ro("batching", [](const Explanation& self) { return to_text(self.batching); })
      .def("__str__", [](const Explanation& self) { return to_text(self.to_table()); })
      .def("to_summary", [](const Explanation& self) { return to_text(self.to_summary()); })
      .def("to_json", &Explanation::to_json)
      .def("to_dot", [](const Explanation& self) { return to_text(self.to_dot()); });
  nb::class_<ProfilingInfo>(module, "ProfilingInfo")
      .def_prop_ro("node_name", [](const ProfilingInfo& node) { return to_text(node.node_name); })
      .def_ro("primitive", &ProfilingInfo::primitive)
      .def_ro("kernel", &ProfilingInfo::kernel)
      .def_ro("bytes", &ProfilingInfo::bytes)
      .def_ro("launches", &ProfilingInfo::launches)
      .def_ro("start_us", &ProfilingInfo::start_us)
      .def_ro("duration_us", &ProfilingInfo::duration_us);
}

NB_MODULE(_core, module) {
  // What a daemon thread holds is never freed.
  nb::set_leak_warnings(false);
  stop_threads_at_exit();
  module.attr("version") = NIBBLE_VERSION;
  const nb::object error = add_exception<Error>(module, "Error", PyExc_RuntimeError);
  add_exception<OutOfMemory>(module, "OutOfMemory", error);
  add_exception<Cancelled>(module, "Cancelled", error);
  bind_reports(module);
  bind_models(module);
  bind_generation(module);
  bind_kernels(module);
  bind_ranks(module);
}

}  // namespace nibble::python
