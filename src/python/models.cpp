#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

using Request = Locked<InferRequest>;

void set_callback(Request& self, nb::callable function) {
  const auto on_end = [held = shared(std::move(function))](const std::exception_ptr& failure) {
    const Callback callback;
    const nb::gil_scoped_acquire acquired;
    (*held)(!failure);
  };
  self.use([&](InferRequest& request) { request.set_callback(on_end); });
}

void bind_requests(nb::module_& module) {
  using State = Locked<VariableState>;
  nb::class_<State>(module, "VariableState")
      .def_prop_ro("name", [](State& self) { return to_text(self.unlocked().get_name()); })
      .def_prop_rw(
          "state", [](State& self) { return to_array(locked(&VariableState::get_state)(self)); },
          [](State& self, nb::handle value) { locked (&VariableState::set_state)(self, to_tensor(value)); })
      .def("reset", locked(&VariableState::reset));

  nb::class_<Request>(module, "InferRequest")
      .def(
          "set_input",
          [](Request& self, std::size_t index, nb::handle array, const std::optional<std::string>& type) {
            locked (&InferRequest::set_input_tensor)(self, index, to_tensor(array, type));
          },
          "index"_a, "array"_a, "type"_a.none())
      .def("get_tensor",
           [](Request& self, const std::string& name) {
             return to_array(locked(&InferRequest::get_tensor)(self, name));
           })
      .def("get_output",
           [](Request& self, std::size_t index) {
             return to_array(locked(&InferRequest::get_output_tensor)(self, index));
           })
      .def("infer", locked(&InferRequest::infer))
      .def("start_async", locked(&InferRequest::start_async))
      .def(
          "wait_for",
          [](Request& self, std::int64_t milliseconds) {
            return self.unlocked().wait_for(std::chrono::milliseconds(milliseconds));
          },
          Released())
      .def("set_callback", set_callback)
      .def("cancel", [](Request& self) { self.unlocked().cancel(); })
      .def("query_state",
           [](Request& self) {
             nb::list states;
             for (const VariableState& state : locked (&InferRequest::query_state)(self))
               states.append(State(state, self.mutex()));
             return states;
           })
      .def("reset_state", locked(&InferRequest::reset_state))
      .def("trim_state", locked(&InferRequest::trim_state))
      .def("get_profiling_info", locked(&InferRequest::get_profiling_info))
      .def("get_selection", locked(&InferRequest::get_selection));
}

}  // namespace

bool stop(InferRequest& request, std::recursive_mutex& /*mutex*/) {
  request.cancel();
  try {
    return request.wait_for({});
  } catch (const std::exception&) {
    return true;
  }
}

void bind_models(nb::module_& module) {
  bind_requests(module);
  nb::class_<PortInfo>(module, "Port")
      .def_prop_ro("names",
                   [](const PortInfo& port) {
                     nb::list names;
                     for (const std::string& name : port.names) names.append(to_text(name));
                     return names;
                   })
      .def_prop_ro("any_name", [](const PortInfo& port) { return to_text(port.get_any_name()); })
      .def_prop_ro("element_type", [](const PortInfo& port) { return to_string(port.type); })
      .def_ro("shape", &PortInfo::shape);
  nb::class_<CompiledModel>(module, "CompiledModel")
      .def_prop_ro("inputs", &CompiledModel::inputs, nb::rv_policy::copy)
      .def_prop_ro("outputs", &CompiledModel::outputs, nb::rv_policy::copy)
      .def_prop_ro("device", &CompiledModel::device)
      .def(
          "create_infer_request", [](const CompiledModel& self) { return Request(self.create_infer_request()); },
          Released());

  module.def(
      "available_devices", [] { return Core().get_available_devices(); }, Released());
  module.def(
      "device_info", [](const std::string& device) { return Core().get_device_info(device); }, Released());
  module.def("compile_model", [](const std::filesystem::path& model, const std::string& device, const nb::dict& given) {
    const Options options = to_options(given);
    const WithoutGil released;
    return Core().compile_model(model, device, options);
  });
  module.def("explain", [](const std::filesystem::path& model, const std::string& device, const nb::dict& given,
                           const std::map<std::string, Shape>& shapes) {
    const Options options = to_options(given);
    const WithoutGil released;
    return Core().explain(model, device, options, shapes);
  });
  module.def("explain_step", [](const std::filesystem::path& model, const std::string& device, const nb::dict& given,
                                std::int64_t tokens, std::int64_t past) {
    const Options options = to_options(given);
    const WithoutGil released;
    return Core().explain_step(model, {tokens, past}, device, options);
  });
}

}  // namespace nibble::python
