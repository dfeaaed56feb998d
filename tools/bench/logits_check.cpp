#include "tools/bench/logits_check.hpp"

#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/reduce.hpp"
#include "nibble/core.hpp"
#include "src/plugin/impl.hpp"
#include "tools/bench/language.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

using graph::Task;

constexpr std::int64_t forced_steps = 4;
constexpr std::int64_t short_prompt = 4;
constexpr float near_tie = 1.05F;

/// About three times the worst error of any model in docs/performance.md, since the model may be anybody's.
double allowed_error(const graph::Program& program) {
  if (program.options().kv_cache_type == DataType::u8) return 6e-2;
  if (program.options().precision == Precision::f32 && program.options().kv_cache_type != DataType::f16) return 3e-5;
  // Without tensor cores only the KV cache is narrowed.
  return program.device().has_mma() ? 5e-3 : 3e-3;
}

Tensor read_output(ocl::Stream& stream, const Task& task, std::size_t port) {
  Tensor tensor(task.node->types[port], task.shape);
  stream.download(*task.outputs[port], tensor);
  return tensor;
}

/// They are a softmax's, or the logits themselves where the softmax comes after the choice.
bool gives_router_scores(const graph::Node& node) {
  return node.types[0] == DataType::f32 &&
         std::ranges::any_of(node.users, [](const graph::Node* user) { return user->as<graph::TopK>() != nullptr; });
}

template <class T>
std::span<T> row_of(const Tensor& matrix, std::int64_t row) {
  const std::int64_t width = matrix.get_shape().back();
  return {matrix.data<T>() + row * width, static_cast<std::size_t>(width)};
}

/// Fills in the experts of a region's routings, with which its trace ends.
void read_trace(ocl::Stream& stream, const Task& last, const std::vector<Tensor>& experts) {
  const Tensor trace(DataType::u8, {last.choice->trace_bytes});
  stream.download(*last.outputs[1], trace);
  const std::byte* end = trace.data() + trace.get_byte_size();
  for (auto each = experts.rbegin(); each != experts.rend(); ++each)
    std::copy_n(end -= each->get_byte_size(), each->get_byte_size(), each->data());
}

}  // namespace

bool settle_near_tie(std::span<float> scores, std::span<const std::int32_t> chosen) {
  float weakest = 1;
  for (const std::int32_t expert : chosen) {
    if (expert < 0 || expert >= std::ssize(scores)) fail("a router chose expert {} of {}", expert, scores.size());
    weakest = std::min(weakest, scores[static_cast<std::size_t>(expert)]);
  }
  std::vector<float*> rivals;
  for (float& score : scores) {
    if (score < weakest || std::ranges::count(chosen, &score - scores.data()) > 0) continue;
    if (score > near_tie * weakest) return false;
    rivals.push_back(&score);
  }
  for (float* score : rivals) *score = 0;
  return !rivals.empty();
}

bool settle_near_tie_of_logits(std::span<float> logits, std::span<const std::int32_t> chosen) {
  const float top = std::ranges::max(logits);
  std::vector<float> scores;
  for (const float logit : logits) scores.push_back(std::exp(logit - top));
  if (!settle_near_tie(scores, chosen)) return false;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    if (scores[i] == 0) logits[i] = std::numeric_limits<float>::lowest();
  }
  return true;
}

LogitsCheck::LogitsCheck(const CompiledModel& model, std::span<const std::int64_t> contexts, std::int64_t chunk)
    : chunk_(chunk), allowed_error_(allowed_error(*model.impl().program)), short_run_(record(model, short_prompt)) {
  for (const std::int64_t context : contexts) runs_.push_back(record(model, context));
}

LogitsCheck::Run LogitsCheck::record(const CompiledModel& model, std::int64_t prompt) const {
  Run run{prompt, random_tokens(model, prompt + forced_steps)};
  InferRequest request = model.create_infer_request();
  graph::Network& network = request.impl().network;
  std::vector<Tensor> in_region;
  network.observe([&](const Task& task) {
    const bool stacked = task.choice && task.choice->selection.stacked;
    if (task.node->as<graph::ExpertRouting>() != nullptr) {
      run.experts.push_back(stacked ? in_region.emplace_back(DataType::i32, task.shape)
                                    : read_output(network.stream(task.node->part), task, 1));
    }
    if (stacked && !task.commands.empty())
      read_trace(network.stream(task.node->part), task, std::exchange(in_region, {}));
  });
  run.logits = forced_logits(request, run.tokens, prompt, chunk_);
  return run;
}

Report LogitsCheck::compare(const Run& run, const CompiledModel& unfused, std::string_view against) const {
  std::deque<Tensor> experts = run.experts;
  std::int64_t choices = 0;
  std::int64_t settled = 0;
  InferRequest request = unfused.create_infer_request();
  graph::Network& network = request.impl().network;
  network.observe([&](const Task& task) {
    if (experts.empty() || !gives_router_scores(*task.node) || task.shape[0] != experts[0].get_shape()[0]) return;
    const Tensor scores = read_output(network.stream(task.node->part), task, 0);
    const auto settle = task.node->as<graph::Softmax>() != nullptr ? settle_near_tie : settle_near_tie_of_logits;
    for (std::int64_t token = 0; token < task.shape[0]; ++token, ++choices)
      settled += settle(row_of<float>(scores, token), row_of<std::int32_t>(experts[0], token)) ? 1 : 0;
    network.stream(task.node->part).upload(scores, *task.outputs[0]);
    experts.pop_front();
  });
  const double error = relative_error(run.logits, forced_logits(request, run.tokens, run.prompt, chunk_));
  if (!(error <= allowed_error_))
    fail("at context {} the logits differ from those of {}: the error is {:.2g}", run.prompt, against, error);
  Report row{{"context", run.prompt}, {"against", against}, {"error", error}};
  if (choices > 0) row.update({{"router_choices", choices}, {"near_ties_settled", settled}});
  return row;
}

Report LogitsCheck::compare(const std::filesystem::path& path, const Settings& settings) const {
  Options plain = settings.options;
  plain.fusion = false;
  plain.precision = Precision::f32;
  plain.profiling = false;
  plain.force_layout.clear();
  plain.force_kernel.clear();
  Report rows = Report::array();
  {
    const CompiledModel unfused = Core().compile_model(path, settings.device, plain);
    for (const Run& run : runs_) rows.push_back(compare(run, unfused, "the unfused graph"));
  }
  const Report worst =
      *std::ranges::max_element(rows, {}, [](const Report& row) { return row["error"].get<double>(); });
  plain.force_kernel = {"reference"};
  rows.push_back(compare(short_run_, Core().compile_model(path, settings.device, plain), "the reference kernels"));
  return {{"error_against_unfused_f32", worst["error"]},
          {"error_against_reference_kernels", rows.back()["error"]},
          {"runs", rows}};
}

}  // namespace nibble::bench
