#include "src/ranks/agreement.hpp"

#include <xxhash.h>

#include <algorithm>
#include <limits>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace nibble::ranks {
namespace {

constexpr char plain_error = 'E', out_of_memory = 'M', cancellation = 'C', success = 'S';

Parts end_to_end(std::span<const std::int64_t> sizes) {
  Parts parts;
  std::int64_t next = 0;
  for (const std::int64_t size : sizes) {
    if (next + size > std::numeric_limits<int>::max()) end_all("the messages of one step exceed 2 GiB");
    parts.counts.push_back(static_cast<int>(size));
    parts.firsts.push_back(static_cast<int>(std::exchange(next, next + size)));
  }
  return parts;
}

[[noreturn]] void explain(const std::vector<std::string>& outcomes) {
  const auto differing = std::ranges::find_if(outcomes, [&](const std::string& text) { return text != outcomes[0]; });
  const auto failed = std::ranges::find_if(outcomes, [](const std::string& text) { return text[0] != success; });
  if (failed != outcomes.end()) {
    const std::string prefix = differing == outcomes.end() ? "" : fmt::format("rank {}: ", failed - outcomes.begin());
    std::rethrow_exception(to_failure(*failed, prefix));
  }
  const std::vector first = split(std::string_view(outcomes[0]).substr(1), '\n');
  const std::vector other = split(std::string_view(*differing).substr(1), '\n');
  const auto [one, another] = std::ranges::mismatch(first, other);
  fail("the ranks disagree: rank 0 has {}, and rank {} has {}", one == first.end() ? "no such call" : *one,
       differing - outcomes.begin(), another == other.end() ? "no such call" : *another);
}

}  // namespace

std::vector<std::string> swap_messages(const std::vector<std::string>& messages) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(place().size));
  std::ranges::transform(messages, sizes.begin(), &std::string::size);
  const Parts parts = end_to_end(swap_words(sizes));
  const std::string sent = join(messages, "");
  std::string received(static_cast<std::size_t>(parts.firsts.back() + parts.counts.back()), '\0');
  swap_items(std::array{Transfer{sent.data(), end_to_end(sizes), received.data(), parts, 1}});
  std::vector<std::string> result;
  for (std::size_t rank = 0; rank < sizes.size(); ++rank)
    result.emplace_back(received, parts.firsts[rank], parts.counts[rank]);
  return result;
}

void agree(const std::function<Premises()>& action) {
  const auto size = static_cast<std::size_t>(place().size);
  std::string outcome;
  try {
    outcome = success + join(action(), "\n");
  } catch (const std::exception&) {
    outcome = to_text(std::current_exception());
  }
  // Only a failure's is negative.
  const auto digest =
      outcome[0] == success ? static_cast<std::int64_t>(XXH3_64bits(outcome.data(), outcome.size()) >> 1) : -1;
  const std::vector digests = swap_words(std::vector(size, digest));
  if (digest < 0 || std::ranges::count(digests, digest) != std::ssize(digests))
    explain(swap_messages(std::vector(size, outcome)));
}

std::string to_text(const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const OutOfMemory& error) {
  return out_of_memory + std::string(error.what());
} catch (const std::bad_alloc&) {
  return out_of_memory + std::string("out of host memory");
} catch (const Cancelled& error) {
  return cancellation + std::string(error.what());
} catch (const std::exception& error) {
  return plain_error + std::string(error.what());
}

std::exception_ptr to_failure(std::string_view text, std::string_view prefix) {
  const std::string message = fmt::format("{}{}", prefix, text.substr(1));
  if (text[0] == out_of_memory) return std::make_exception_ptr(OutOfMemory(message));
  return text[0] == cancellation ? std::make_exception_ptr(Cancelled(message))
                                 : std::make_exception_ptr(Error(message));
}

}  // namespace nibble::ranks
