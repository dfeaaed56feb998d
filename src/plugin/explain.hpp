#pragma once

#include <filesystem>
#include <map>
#include <optional>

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

/// Behind Core::explain and Core::explain_step.
Explanation explain(const std::filesystem::path& model, const std::string& device, const Options& options,
                    const Question& question);

}  // namespace nibble
