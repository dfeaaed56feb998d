#include "src/ranks/messages.hpp"

#include <cstring>
#include <nlohmann/json.hpp>

#include "src/ranks/agreement.hpp"

namespace nibble::ranks {
namespace {

using Json = nlohmann::json;

/// The bindings name every field, so a field that is added to a struct does not compile until it is listed here.
#define NIBBLE_FIELDS(Type, ...)  \
  auto fields_of(Type& value) {   \
    auto& [__VA_ARGS__] = value;  \
    return std::tie(__VA_ARGS__); \
  }

NIBBLE_FIELDS(GenerationOptions, max_new_tokens, stop_tokens, temperature, top_k, top_p, repetition_penalty, seed,
              prefill_chunk, min_p, presence_penalty, frequency_penalty, logit_bias, min_new_tokens, logprobs,
              prompt_logprobs, embeddings)
NIBBLE_FIELDS(PromptEmbeddings, start, rows, positions, look_ahead)
NIBBLE_FIELDS(EngineOptions, step_rows, max_sequences, prefix_caching, draft)
NIBBLE_FIELDS(EngineEvent, request, token, end, cached_tokens, error, logprobs, prompt_logprobs)
NIBBLE_FIELDS(TokenLogprobs, token, logprob, top)
NIBBLE_FIELDS(RankInfo, host, device, expert_bytes, weight_bytes, requests)
NIBBLE_FIELDS(StepOrder::Request, id, prompt, options, mask)
NIBBLE_FIELDS(StepOrder::Mask, id, mask)
NIBBLE_FIELDS(StepOrder, engine, living, options, added, masks, cancelled)
NIBBLE_FIELDS(StepReply, events, statistics)

/// An engine on several ranks has no draft model.
auto fields_of(DraftOptions& value) { return std::tie(value.lookup, value.tokens); }

template <class T>
concept Struct = requires(T& value) {
  fields_of(value);
};

template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

template <class T>
concept Vector = std::same_as<T, std::vector<typename T::value_type>>;

/// Tokens and masks are long, so they go as they lie in memory.
template <class T>
concept Numbers = Vector<T> && std::integral<typename T::value_type>;

Json binary(const void* data, std::size_t bytes) {
  const auto* first = static_cast<const std::uint8_t*>(data);
  return Json::binary({first, first + bytes});
}

void copy_binary(const Json& json, void* to) { std::ranges::copy(json.get_binary(), static_cast<std::uint8_t*>(to)); }

template <class T>
Json write(const T& value) {
  Json list = Json::array();
  if constexpr (Struct<T>) {
    std::apply([&](const auto&... field) { (list.push_back(write(field)), ...); }, fields_of(const_cast<T&>(value)));
  } else if constexpr (Optional<T>) {
    if (value) list.push_back(write(*value));
  } else if constexpr (std::same_as<T, std::exception_ptr>) {
    if (value) list.push_back(to_text(value));
  } else if constexpr (std::same_as<T, Tensor>) {
    if (value) list = {value.get_element_type(), value.get_shape(), binary(value.data(), value.get_byte_size())};
  } else if constexpr (std::same_as<T, EngineStatistics>) {
    return binary(&value, sizeof value);
  } else if constexpr (Numbers<T>) {
    return binary(value.data(), std::span(value).size_bytes());
  } else if constexpr (Vector<T>) {
    for (const auto& element : value) list.push_back(write(element));
  } else {
    return value;
  }
  return list;
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (Struct<T>) {
    std::size_t next = 0;
    std::apply([&](auto&... field) { (read(json.at(next++), field), ...); }, fields_of(value));
  } else if constexpr (Optional<T>) {
    if (!json.empty()) read(json[0], value.emplace());
  } else if constexpr (std::same_as<T, std::exception_ptr>) {
    if (!json.empty()) value = to_failure(json[0].get<std::string>());
  } else if constexpr (std::same_as<T, Tensor>) {
    if (!json.empty()) copy_binary(json[2], (value = Tensor(json[0].get<DataType>(), json[1].get<Shape>())).data());
  } else if constexpr (std::same_as<T, EngineStatistics>) {
    copy_binary(json, &value);
  } else if constexpr (Numbers<T>) {
    value.resize(json.get_binary().size() / sizeof(typename T::value_type));
    copy_binary(json, value.data());
  } else if constexpr (Vector<T>) {
    for (const Json& element : json) read(element, value.emplace_back());
  } else {
    json.get_to(value);
  }
}

}  // namespace

template <class T>
std::string to_message(const T& value) {
  std::string message;
  Json::to_cbor(write(value), message);
  return message;
}

template <class T>
T from_message(const std::string& message) {
  T value;
  read(Json::from_cbor(message), value);
  return value;
}

template std::string to_message(const StepOrder&);
template std::string to_message(const StepReply&);
template std::string to_message(const RankInfo&);
template StepOrder from_message(const std::string&);
template StepReply from_message(const std::string&);
template RankInfo from_message(const std::string&);

}  // namespace nibble::ranks
