#pragma once

#include "nibble/engine.hpp"
#include "nibble/ranks.hpp"

/// What rank 0 and the others tell each other, and its form on the way, which is CBOR.
namespace nibble::ranks {

/// It changes with the messages or the rounds, so that different releases refuse each other.
inline constexpr int protocol_version = 1;

/// For one step of a rank's part of an engine.
struct StepOrder {
  struct Request {
    RequestId id = 0;
    std::vector<std::int64_t> prompt;
    GenerationOptions options;
    std::vector<std::uint32_t> mask;
  };
  struct Mask {
    RequestId id = 0;
    std::vector<std::uint32_t> mask;
  };

  /// A rank makes its part when it first gets a request for it, and drops those of engines that are not `living`.
  std::int64_t engine = 0;
  std::vector<std::int64_t> living = {};
  EngineOptions options = {};
  std::vector<Request> added = {};
  std::vector<Mask> masks = {};
  std::vector<RequestId> cancelled = {};
};

struct StepReply {
  std::vector<EngineEvent> events = {};
  EngineStatistics statistics = {};
};

/// For the two above and RankInfo.
template <class T>
std::string to_message(const T& value);
template <class T>
T from_message(const std::string& message);

}  // namespace nibble::ranks
