#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

using Request = Locked<InferRequest>;
using Released = nb::call_guard<WithoutGil>;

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

void bind_generator(nb::module_& module) {
  nb::class_<Generation>(module, "Generation")
      .def_ro("tokens", &Generation::tokens)
      .def_ro("times", &Generation::times)
      .def_ro("reused_tokens", &Generation::reused_tokens)
      .def_prop_ro("end", [](const Generation& self) {
        return std::array{"length", "stop_token", "callback"}.at(static_cast<std::size_t>(self.end));
      });

  using Tokens = std::vector<std::int64_t>;
  const GenerationOptions usual;
  nb::class_<Locked<Generator>>(module, "Generator")
      .def(
          "generate",
          [](Locked<Generator>& self, const Tokens& prompt, std::int64_t max_new_tokens, const Tokens& stop_tokens,
             float temperature, std::int64_t top_k, float top_p, float repetition_penalty, std::uint64_t seed,
             std::int64_t prefill_chunk, const std::optional<nb::callable>& on_token) {
            const GenerationOptions options{max_new_tokens, stop_tokens,        temperature, top_k,
                                            top_p,          repetition_penalty, seed,        prefill_chunk};
            return locked(&Generator::generate)(self, prompt, options, [&](std::int64_t token) {
              const nb::gil_scoped_acquire acquired;
              if (PyErr_CheckSignals() != 0) throw nb::python_error();
              return !on_token || !(*on_token)(token).is(nb::bool_(false));
            });
          },
          "prompt"_a, nb::kw_only(), "max_new_tokens"_a = usual.max_new_tokens, "stop_tokens"_a = usual.stop_tokens,
          "temperature"_a = usual.temperature, "top_k"_a = usual.top_k, "top_p"_a = usual.top_p,
          "repetition_penalty"_a = usual.repetition_penalty, "seed"_a = usual.seed,
          "prefill_chunk"_a = usual.prefill_chunk, "on_token"_a = nb::none())
      .def_prop_ro("context", locked(&Generator::context))
      .def("reset", locked(&Generator::reset))
      .def("cancel", [](Locked<Generator>& self) { self.unlocked().request().cancel(); });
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

bool stop(Generator& generator, std::recursive_mutex& /*mutex*/) {
  generator.request().cancel();
  return true;
}

void bind_models(nb::module_& module) {
  bind_requests(module);
  bind_generator(module);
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
          Released())
      .def(
          "create_generator", [](const CompiledModel& self) { return Locked<Generator>(Generator(self)); }, Released());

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
}

}  // namespace nibble::python
