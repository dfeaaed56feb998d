// Written against release 0.1.0 (commit 1ee4476), and never edited to follow a change: see README.md.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

namespace released {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// A new empty folder that goes when the process ends.
fs::path new_folder();
std::string text_of(const fs::path& file);
void write(const fs::path& file, const std::string& bytes);

struct Outcome {
  int status;
  std::string out, err;
};

/// Runs `nibble` through the shell, after the assignments in `variables`. No path in it may need quoting.
Outcome command(const std::string& arguments, const std::string& variables = "");
/// The same, for a command that must succeed.
std::string output_of(const std::string& arguments, const std::string& variables = "");

/// y [?,2] = x [?,3] * {{1, 2, 3}, {4, 5, 6}}', in a node called "product". The input is also called "features".
const std::string& product_model();
/// The folder of qwen2-tiny: 1000 tokens, two layers, and two KV heads of 64.
const std::string& language_model();
/// What `nibble bench --json` said when it wrote that.
const Json& language_model_report();

}  // namespace released
