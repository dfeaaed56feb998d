#include <cstring>
#include <set>

#include "base/fail.hpp"
#include "src/python/bindings.hpp"

namespace nibble::python {
namespace {

using Tokens = std::vector<std::int64_t>;

/// An engine and its requests that have not ended, which the GIL guards.
struct TrackedEngine {
  Engine engine;
  std::set<RequestId> open = {};
};

/// The driver must not be torn down under a step that was queued ahead.
bool stop(TrackedEngine& tracked, std::recursive_mutex& mutex) {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return false;
  for (const RequestId request : std::exchange(tracked.open, {})) tracked.engine.cancel(request);
  while (!tracked.engine.idle()) tracked.engine.step();
  return true;
}

/// For the calls that do not wait for a step. They are too short to be worth giving up the GIL.
Engine& beside_step(Locked<TrackedEngine>& self) {
  ocl::require_own_driver();
  return self.unlocked().engine;
}

/// What a call that threw `error` would have raised.
nb::object to_exception(const std::exception_ptr& error) {
  if (!error) return nb::none();
  try {
    return nb::cpp_function([&] { std::rethrow_exception(error); })();
  } catch (const nb::python_error& raised) {
    return nb::borrow(raised.value());
  }
}

std::vector<std::uint32_t> to_mask(const nb::bytes& bytes) {
  if (bytes.size() == 0 || bytes.size() % 4 != 0)
    fail("a mask is made of words of 4 bytes, and cannot have {} bytes", bytes.size());
  std::vector<std::uint32_t> mask(bytes.size() / 4);
  std::memcpy(mask.data(), bytes.c_str(), bytes.size());
  return mask;
}

LookAhead to_look_ahead(const std::string& name) {
  if (name == "never") return LookAhead::never;
  if (name == "in_windows") return LookAhead::in_windows;
  if (name == "everywhere") return LookAhead::everywhere;
  fail("look_ahead is 'never', 'in_windows' or 'everywhere', not '{}'", name);
}

/// From nibble.PromptEmbeddings, or other tuples like them.
std::vector<PromptEmbeddings> to_embeddings(const std::vector<nb::tuple>& given) {
  std::vector<PromptEmbeddings> all;
  for (const nb::tuple& one : given) {
    std::int64_t start = 0;
    if (one.size() < 2 || one.size() > 4 || !nb::try_cast(one[0], start))
      fail(
          "each of the embeddings is a tuple of the first token's index, the rows, and optionally their positions and "
          "look_ahead");
    all.push_back({start, to_tensor(one[1], "f32"), one.size() == 2 || one[2].is_none() ? Tensor() : to_tensor(one[2]),
                   one.size() == 4 ? to_look_ahead(nb::str(nb::handle(one[3])).c_str()) : LookAhead::never});
  }
  return all;
}

/// Defines a method that takes a prompt, GenerationOptions as keywords, and `More`.
template <class... More, class Self, class Action, class... Names>
void def_with_options(nb::class_<Self>& type, const char* name, Action action, const Names&... more_names) {
  const GenerationOptions usual;
  type.def(
      name,
      [action](Self& self, const Tokens& prompt, std::int64_t max_new_tokens, const Tokens& stop_tokens,
               float temperature, std::int64_t top_k, float top_p, float repetition_penalty, std::uint64_t seed,
               std::int64_t prefill_chunk, float min_p, float presence_penalty, float frequency_penalty,
               const std::optional<std::map<std::int64_t, float>>& logit_bias, std::int64_t min_new_tokens,
               std::optional<std::int64_t> logprobs, std::optional<std::int64_t> prompt_logprobs,
               const std::vector<nb::tuple>& embeddings, const More&... more) {
        GenerationOptions options{max_new_tokens, stop_tokens,        temperature, top_k,
                                  top_p,          repetition_penalty, seed,        prefill_chunk};
        options.min_p = min_p, options.min_new_tokens = min_new_tokens;
        options.presence_penalty = presence_penalty, options.frequency_penalty = frequency_penalty;
        options.logprobs = logprobs, options.prompt_logprobs = prompt_logprobs;
        if (logit_bias) options.logit_bias = *logit_bias;
        options.embeddings = to_embeddings(embeddings);
        return action(self, prompt, options, more...);
      },
      "prompt"_a, nb::kw_only(), "max_new_tokens"_a = usual.max_new_tokens, "stop_tokens"_a = usual.stop_tokens,
      "temperature"_a = usual.temperature, "top_k"_a = usual.top_k, "top_p"_a = usual.top_p,
      "repetition_penalty"_a = usual.repetition_penalty, "seed"_a = usual.seed, "prefill_chunk"_a = usual.prefill_chunk,
      "min_p"_a = usual.min_p, "presence_penalty"_a = usual.presence_penalty,
      "frequency_penalty"_a = usual.frequency_penalty, "logit_bias"_a = nb::none(),
      "min_new_tokens"_a = usual.min_new_tokens, "logprobs"_a = nb::none(), "prompt_logprobs"_a = nb::none(),
      "embeddings"_a = nb::tuple(), more_names...);
}

void raise_on_signal() {
  const Callback callback;
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_generator(nb::module_& module) {
  nb::class_<TokenLogprobs>(module, "TokenLogprobs")
      .def_ro("token", &TokenLogprobs::token)
      .def_ro("logprob", &TokenLogprobs::logprob)
      .def_ro("top", &TokenLogprobs::top);
  nb::class_<Generation>(module, "Generation")
      .def_ro("logprobs", &Generation::logprobs, nb::rv_policy::copy)
      .def_ro("prompt_logprobs", &Generation::prompt_logprobs, nb::rv_policy::copy)
      .def_ro("tokens", &Generation::tokens)
      .def_ro("times", &Generation::times)
      .def_ro("reused_tokens", &Generation::reused_tokens)
      .def_ro("steps", &Generation::steps)
      .def_ro("drafted_tokens", &Generation::drafted_tokens)
      .def_ro("accepted_tokens", &Generation::accepted_tokens)
      .def_prop_ro("end", [](const Generation& self) {
        return std::array{"length", "stop_token", "callback"}.at(static_cast<std::size_t>(self.end));
      });

  using Self = Locked<Generator>;
  using OnToken = std::optional<nb::callable>;
  nb::class_<Self> type(module, "Generator");
  def_with_options<OnToken>(
      type, "generate",
      [](Self& self, const Tokens& prompt, const GenerationOptions& options, const OnToken& on_token) {
        const Generator::OnToken call = [&](std::int64_t token) {
          const nb::gil_scoped_acquire acquired;
          return !(*on_token)(token).is(nb::bool_(false));
        };
        return locked(&Generator::generate)(self, prompt, options, on_token ? call : nullptr);
      },
      "on_token"_a = nb::none());
  type.def_prop_ro("context", locked(&Generator::context))
      .def("reset", locked(&Generator::reset))
      .def("cancel", [](Self& self) { self.unlocked().request().cancel(); });
  module.def(
      "create_generator",
      [](const CompiledModel& model, bool lookup, const std::optional<CompiledModel>& draft_model,
         std::optional<std::int64_t> draft_tokens) {
        Generator generator(model, {lookup, draft_model, draft_tokens});
        generator.set_step_callback(raise_on_signal);
        return Self(std::move(generator));
      },
      "model"_a, "lookup"_a = false, "draft_model"_a = nb::none(), "draft_tokens"_a = nb::none(), Released());
}

void bind_engine_reports(nb::module_& module) {
  nb::class_<EngineEvent>(module, "EngineEvent")
      .def_ro("request", &EngineEvent::request)
      .def_ro("token", &EngineEvent::token)
      .def_prop_ro("end",
                   [](const EngineEvent& self) -> std::optional<std::string_view> {
                     if (!self.end) return std::nullopt;
                     constexpr std::array names{"length", "stop_token", "cancelled", "failed"};
                     return names.at(static_cast<std::size_t>(*self.end));
                   })
      .def_ro("cached_tokens", &EngineEvent::cached_tokens)
      .def_ro("logprobs", &EngineEvent::logprobs, nb::rv_policy::copy)
      .def_ro("prompt_logprobs", &EngineEvent::prompt_logprobs, nb::rv_policy::copy)
      .def_prop_ro("error", [](const EngineEvent& self) { return to_exception(self.error); });
  nb::class_<EngineStatistics>(module, "EngineStatistics")
      .def_ro("running", &EngineStatistics::running)
      .def_ro("waiting", &EngineStatistics::waiting)
      .def_ro("steps", &EngineStatistics::steps)
      .def_ro("computed_tokens", &EngineStatistics::computed_tokens)
      .def_ro("preemptions", &EngineStatistics::preemptions)
      .def_ro("late_masks", &EngineStatistics::late_masks)
      .def_ro("drafted_tokens", &EngineStatistics::drafted_tokens)
      .def_ro("accepted_tokens", &EngineStatistics::accepted_tokens)
      .def_ro("failed_drafts", &EngineStatistics::failed_drafts)
      .def_ro("used_pages", &EngineStatistics::used_pages)
      .def_ro("cached_pages", &EngineStatistics::cached_pages)
      .def_ro("free_pages", &EngineStatistics::free_pages)
      .def_ro("kv_cache_bytes", &EngineStatistics::kv_cache_bytes)
      .def_ro("launch_seconds", &EngineStatistics::launch_seconds)
      .def_ro("wait_seconds", &EngineStatistics::wait_seconds)
      .def_ro("host_seconds", &EngineStatistics::host_seconds);
}

void bind_engine(nb::module_& module) {
  using Self = Locked<TrackedEngine>;
  nb::class_<Self> type(module, "Engine");
  type.def(
      "__init__",
      [](Self* self, const CompiledModel& model, std::int64_t step_rows, std::int64_t max_sequences,
         bool prefix_caching, bool lookup, const std::optional<CompiledModel>& draft_model,
         std::optional<std::int64_t> draft_tokens) {
        new (self)
            Self({Engine(model, {step_rows, max_sequences, prefix_caching, {lookup, draft_model, draft_tokens}})});
      },
      "model"_a, "step_rows"_a, "max_sequences"_a, "prefix_caching"_a, "lookup"_a = false, "draft_model"_a = nb::none(),
      "draft_tokens"_a = nb::none(), Released());
  using Mask = std::optional<nb::bytes>;
  def_with_options<Mask>(
      type, "add",
      [](Self& self, const Tokens& prompt, const GenerationOptions& options, const Mask& allowed) {
        const std::vector<std::uint32_t> mask = allowed ? to_mask(*allowed) : std::vector<std::uint32_t>();
        return *self.unlocked().open.insert(beside_step(self).add(prompt, options, mask)).first;
      },
      "allowed"_a = nb::none());
  type.def(
          "allow",
          [](Self& self, RequestId request, const nb::bytes& allowed) {
            beside_step(self).allow(request, to_mask(allowed));
          },
          "request"_a, "allowed"_a)
      .def(
          "cancel", [](Self& self, RequestId request) { beside_step(self).cancel(request); }, "request"_a)
      .def("step",
           [](Self& self) {
             std::vector<EngineEvent> events = self.use([](TrackedEngine& tracked) { return tracked.engine.step(); });
             for (const EngineEvent& event : events) {
               if (event.end) self.unlocked().open.erase(event.request);
             }
             return events;
           })
      .def("idle", [](Self& self) { return beside_step(self).idle(); })
      .def("statistics", [](Self& self) { return beside_step(self).statistics(); })
      .def("batching", [](Self& self) { return to_text(beside_step(self).batching()); });
}

}  // namespace

bool stop(Generator& generator, std::recursive_mutex& /*mutex*/) {
  generator.request().cancel();
  return true;
}

void bind_generation(nb::module_& module) {
  bind_generator(module);
  bind_engine_reports(module);
  bind_engine(module);
}

}  // namespace nibble::python
