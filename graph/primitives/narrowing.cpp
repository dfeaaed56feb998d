#include "graph/primitives/narrowing.hpp"

namespace nibble::graph {

std::vector<DataType> output_types_of(selector::Forms forms) {
  return std::vector(forms.wide_output && forms.narrow_output ? 2 : 1, DataType::f32);
}

std::string with_forms(std::string details, selector::Forms forms) {
  const auto add = [&](std::string_view part) { details.append(details.empty() ? "" : ", ").append(part); };
  if (forms.narrow_input) add("from f16");
  if (forms.narrow_output) add(forms.wide_output ? "to f32 and f16" : "to f16");
  return details;
}

std::int64_t traffic_saved(selector::Forms forms, Operands in, const Shape& out) {
  return (forms.narrow_input ? 2 * element_count(in[0].shape) : 0) + (forms.narrow_output ? 2 * element_count(out) : 0);
}

void change_plans(selector::Selection& selection, std::string_view except,
                  const std::function<void(selector::Plan&)>& change) {
  for (selector::Candidate& candidate : selection.candidates) {
    if (!candidate.plan || candidate.kernel == except) continue;
    candidate.plan = [change, inner = candidate.plan](const selector::Knobs& knobs) {
      selector::Plan plan = inner(knobs);
      change(plan);
      return plan;
    };
    if (!candidate.portable_plan) continue;
    candidate.portable_plan = [change, inner = candidate.portable_plan] {
      std::optional<selector::Plan> plan = inner();
      if (plan) change(*plan);
      return plan;
    };
  }
}

void adapt_to_forms(selector::Selection& selection, std::string_view except, selector::Forms forms,
                    selector::WideMatrix input, selector::WideMatrix output, const selector::DeviceCaps& device) {
  if (forms == selector::Forms{}) return;
  change_plans(selection, except,
               [=, &device](selector::Plan& plan) { selector::adapt_to_forms(plan, forms, input, output, device); });
}

}  // namespace nibble::graph
