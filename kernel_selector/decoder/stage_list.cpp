#include "kernel_selector/decoder/stage_list.hpp"

#include <algorithm>
#include <deque>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

using From = Decoder::Link::From;

constexpr std::size_t stage_words = 32;
constexpr std::size_t output_buffer = 11;
constexpr std::size_t partials_buffer = 13;

/// How decoder_begin.cl numbers buffers.
enum Number : std::uint8_t { no_buffer, in_exchange, region_output, in_trace, first_address };

struct Buffer {
  std::size_t number = no_buffer;
  std::int64_t first_word = 0;
  std::uint32_t tag = 0;
};

/// Gives out areas of the exchange. A tag tells a value from the one before only if that was written in every word that
/// is read now, so an area serves values of one size, and one pattern if they leave gaps.
class Areas {
 public:
  explicit Areas(std::int64_t first_word) : end(first_word) {}

  Buffer take(std::int64_t words, std::size_t pattern, std::size_t writer, std::size_t last_reader) {
    std::deque<Area>& alike = areas_[{words, pattern}];
    const auto idle =
        std::ranges::find_if(alike, [&](const Area& area) { return area.last_reader + stage_lag <= writer; });
    Area& area = idle != alike.end() ? *idle : alike.emplace_back(Area{std::exchange(end, end + round_up(words, 32))});
    area.last_reader = last_reader;
    area.tag ^= 1;
    return {in_exchange, area.first_word, area.tag};
  }

  std::int64_t end;

 private:
  struct Area {
    std::int64_t first_word;
    std::size_t last_reader = 0;
    std::uint32_t tag = 0;
  };
  std::map<std::pair<std::int64_t, std::size_t>, std::deque<Area>> areas_;
};

std::vector<std::array<std::size_t, 2>> last_readers(const Decoder& region) {
  std::vector<std::array<std::size_t, 2>> last;
  for (std::size_t i = 0; i < region.body.size(); ++i) {
    last.push_back({i, i});
    for (const Decoder::Link& link : region.body[i].inputs) {
      if (link.from == From::node) last[link.index].at(link.port) = i;
    }
  }
  return last;
}

}  // namespace

StageList list_stages(const Decoder& region, const std::vector<Stage>& stages, std::int64_t compute_units) {
  StageList list;
  Areas areas(roll_words + round_up(std::ssize(stages), 32));
  const auto last = last_readers(region);
  std::vector<std::array<Buffer, 2>> outputs(stages.size());
  std::map<std::size_t, std::size_t> numbers;
  const auto source = [&](const Decoder::Link& link) {
    if (link.from == From::nowhere) return Buffer{};
    if (link.from == From::node) return outputs[link.index].at(link.port);
    const auto [entry, added] = numbers.emplace(link.index, first_address + list.inputs.size());
    if (added) list.inputs.push_back(static_cast<std::uint32_t>(link.index));
    return Buffer{entry->second};
  };

  std::int64_t first_rank = 0;
  std::int64_t trace_words = std::ssize(stages) + 1;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    std::array<Buffer, partials_buffer + 1> buffers;
    for (std::size_t input = 0; input < output_buffer; ++input) buffers.at(input) = source(region.body[i].input(input));
    for (const std::size_t port : {0, 1}) {
      if (stage.output_words.at(port) == 0) continue;
      const bool leaves = port == 0 && i + 1 == stages.size();
      buffers.at(output_buffer + port) = outputs[i].at(port) =
          leaves ? Buffer{region_output} : areas.take(stage.output_words.at(port), 0, i, last[i].at(port));
    }
    if (const auto* routing = std::get_if<ExpertRouting>(&region.body[i].params))
      buffers[output_buffer] = {in_trace, std::exchange(trace_words, trace_words + region.rows * routing->top_k)};
    // Which of attention's splits exist depends on its window.
    if (stage.partial_words > 0)
      buffers[partials_buffer] =
          areas.take(stage.partial_words, stage.type == Stage::attention ? 1 + stage.kind : 0, i, i);

    std::array<std::uint32_t, stage_words> words{stage.type, static_cast<std::uint32_t>(stage.kind),
                                                 static_cast<std::uint32_t>(first_rank)};
    for (std::size_t b = 0; b < buffers.size(); ++b) {
      if (buffers.at(b).number == in_exchange) words[3] |= (2 | buffers.at(b).tag) << 2 * b;
      words.at(4 + 2 * b) = static_cast<std::uint32_t>(buffers.at(b).number);
      words.at(5 + 2 * b) = static_cast<std::uint32_t>(4 * buffers.at(b).first_word);
    }
    list.words.insert(list.words.end(), words.begin(), words.end());
    first_rank = (first_rank + stage.jobs) % compute_units;
  }
  list.exchange_words = areas.end;
  return list;
}

}  // namespace nibble::selector
