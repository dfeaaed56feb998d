#include "nibble/ranks.hpp"

#include "src/python/bindings.hpp"

namespace nibble::python {

void bind_ranks(nb::module_& module) {
  nb::class_<RankInfo>(module, "RankInfo")
      .def_prop_ro("host", [](const RankInfo& self) { return to_text(self.host); })
      .def_ro("device", &RankInfo::device)
      .def_ro("expert_bytes", &RankInfo::expert_bytes)
      .def_ro("weight_bytes", &RankInfo::weight_bytes)
      .def_ro("requests", &RankInfo::requests);
  nb::class_<Ranks>(module, "Ranks")
      .def(nb::init<>(), Released())
      .def_static("available", &Ranks::available)
      .def_prop_ro("rank", &Ranks::rank)
      .def_prop_ro("size", &Ranks::size)
      .def("own_device", &Ranks::own_device, "device"_a = "", Released());
  module.def("split_experts", [](const Ranks& ranks, const std::filesystem::path& model, const std::string& device,
                                 const nb::dict& given) {
    const Options options = to_options(given);
    const WithoutGil released;
    return ranks.split_experts(model, device, options);
  });
  module.def("describe_ranks", &Ranks::describe);

  nb::class_<Dispatched>(module, "Dispatched")
      .def_ro("rows", &Dispatched::rows, nb::rv_policy::copy)
      .def_ro("counts", &Dispatched::counts);
  using Self = Locked<ExpertExchange>;
  nb::class_<Self>(module, "ExpertExchange")
      .def(
          "__init__",
          [](Self* self, Locked<Kernels>& kernels, std::int64_t experts) {
            new (self) Self(kernels.use([&](Kernels& own) { return ExpertExchange(own, experts); }), kernels.mutex());
          },
          "kernels"_a, "experts"_a, nb::keep_alive<1, 2>())
      .def("first_expert", locked(&ExpertExchange::first_expert), "rank"_a)
      .def("dispatch", locked(&ExpertExchange::dispatch), "rows"_a, "experts"_a)
      .def("combine", locked(&ExpertExchange::combine), "arrived"_a, "results"_a, "weights"_a);
}

}  // namespace nibble::python
