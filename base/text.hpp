#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Parsing here never depends on the locale.
namespace nibble {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);

/// A name from a model, without the control characters that a terminal or Graphviz would act on.
std::string printable(std::string text);

/// The trimmed pieces between separators; none for blank text.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string join(const std::vector<std::string>& pieces, std::string_view separator = ", ");

/// Such as "1.25 MB".
std::string size_text(double bytes);

std::optional<std::int64_t> parse_integer(std::string_view text);
std::optional<double> parse_float(std::string_view text);

/// Parses "1,2,3", or fails with a message about `what`.
std::vector<std::int64_t> parse_integers(std::string_view text, std::string_view what);

}  // namespace nibble
