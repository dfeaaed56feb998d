#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "graph/exec/forecast.hpp"
#include "nibble/explanation.hpp"
#include "nibble/options.hpp"

namespace nibble {

/// The inference to explain: the one with these input shapes, or a language model's step.
struct Question {
  std::map<std::string, Shape> shapes = {};
  std::optional<ExplainedStep> step = {};
  /// Another kind of model is then explained without the step, and not refused.
  bool step_is_optional = false;
};

/// What an engine would run for one request of a language model.
graph::Forecast forecast_step(graph::Program& program, const ExplainedStep& step);

/// Behind Core::explain and Core::explain_step.
Explanation explain(const std::filesystem::path& model, const std::string& device, const Options& options,
                    const Question& question);

}  // namespace nibble
