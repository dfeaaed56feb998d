#include "src/llm/request_checks.hpp"

#include <cmath>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "kernel_selector/sample/logprobs.hpp"

namespace nibble::llm {
namespace {

void check_options(const GenerationOptions& options) {
  if (options.max_new_tokens < 0) fail("max_new_tokens cannot be {}", options.max_new_tokens);
  if (options.prefill_chunk < 1) fail("prefill_chunk cannot be {}", options.prefill_chunk);
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    fail("the temperature cannot be {}", options.temperature);
  if (options.top_k < 0) fail("top_k cannot be {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) fail("top_p must be above 0 and at most 1, not {}", options.top_p);
  if (!std::isfinite(options.repetition_penalty) || options.repetition_penalty <= 0)
    fail("the repetition penalty cannot be {}", options.repetition_penalty);
  if (!(options.min_p >= 0 && options.min_p <= 1)) fail("min_p must be between 0 and 1, not {}", options.min_p);
  if (!std::isfinite(options.presence_penalty)) fail("the presence penalty cannot be {}", options.presence_penalty);
  if (!std::isfinite(options.frequency_penalty)) fail("the frequency penalty cannot be {}", options.frequency_penalty);
  if (options.min_new_tokens < 0) fail("min_new_tokens cannot be {}", options.min_new_tokens);
  for (const auto& [name, top] :
       {std::pair{"logprobs", options.logprobs}, {"prompt_logprobs", options.prompt_logprobs}}) {
    if (top && (*top < 0 || *top > selector::most_top_logprobs))
      fail("{} must be between 0 and {}, not {}", name, selector::most_top_logprobs, *top);
  }
}

}  // namespace

void check_request(std::span<const std::int64_t> prompt, const GenerationOptions& options, std::int64_t vocabulary) {
  check_options(options);
  if (prompt.empty()) fail("the prompt has no tokens");
  for (const std::int64_t token : prompt) {
    if (token < 0 || token >= vocabulary) fail("token {} is outside the model's vocabulary of {}", token, vocabulary);
  }
  for (const auto& [token, bias] : options.logit_bias) {
    if (token < 0 || token >= vocabulary)
      fail("logit_bias has token {}, which is outside the model's vocabulary of {}", token, vocabulary);
    if (!(bias < INFINITY)) fail("the logit_bias of token {} cannot be {}", token, bias);
  }
}

void check_mask(TokenMask mask, std::int64_t vocabulary) {
  if (std::ssize(mask) != ceil_div(vocabulary, 32))
    fail("a mask for {} tokens has {} words of 32 bits, not {}", vocabulary, ceil_div(vocabulary, 32), mask.size());
}

}  // namespace nibble::llm
