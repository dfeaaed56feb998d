#include "src/llm/given_rows.hpp"

#include <atomic>
#include <cmath>
#include <cstring>

#include "base/fail.hpp"
#include "src/ir/join_parts.hpp"

namespace nibble::llm {
namespace {

/// Time, height and width.
constexpr std::int64_t picture_axes = 3;
constexpr std::int64_t largest_position = 1 << 20;
/// They are searched in turn.
constexpr std::size_t most_known = 4096;

std::int64_t count_of(const PromptEmbeddings& embeddings) { return embeddings.rows.get_shape()[0]; }

bool is_same(const Tensor& a, const Tensor& b) {
  if (!a || !b) return !a && !b;
  return a.get_element_type() == b.get_element_type() && a.get_shape() == b.get_shape() &&
         std::memcmp(a.data(), b.data(), a.get_byte_size()) == 0;
}

std::string describe(const Tensor& tensor) {
  return tensor ? fmt::format("{} {}", to_string(tensor.get_element_type()), to_string(tensor.get_shape())) : "nothing";
}

void check_positions(const Tensor& positions, std::int64_t count) {
  if (is_floating(positions.get_element_type()) || positions.get_shape() != Shape{picture_axes, count})
    fail("the positions of {} embeddings must be integers [3, {}], not {}", count, count, describe(positions));
  for (const std::int64_t position : positions.to_integers()) {
    if (position < 0 || position > largest_position)
      fail("the positions of embeddings must be between 0 and {}, not {}", largest_position, position);
  }
}

/// Writes a span's positions into the last three axes of `all` [axes, 1, rows].
void place(const GivenSpan& span, Tensor& all) {
  const std::int64_t axes = all.get_shape()[0], rows = all.get_shape()[2], end = span.past + span.rows;
  // For the tokens from `first` to `last`, as far as the span has them.
  const auto write = [&](std::int64_t first, std::int64_t last, const auto& position_of) {
    for (std::int64_t at = std::max(first, span.past); at < std::min(last, end); ++at) {
      for (std::int64_t axis = 0; axis < picture_axes; ++axis) {
        const std::int64_t index = (axes - picture_axes + axis) * rows + span.first_row + at - span.past;
        all.set_integer(static_cast<std::size_t>(index), position_of(axis, at));
      }
    }
  };
  std::int64_t shift = 0, done = 0;
  const auto of_text = [&](std::int64_t /*axis*/, std::int64_t at) { return at + shift; };
  for (const PromptEmbeddings& given : span.embeddings) {
    if (!given.positions) continue;
    write(done, given.start, of_text);
    done = given.start + count_of(given);
    const std::vector<std::int64_t> own = given.positions.to_integers();
    write(given.start, done, [&](std::int64_t axis, std::int64_t at) {
      return given.start + shift + own[static_cast<std::size_t>(axis * count_of(given) + at - given.start)];
    });
    shift += std::ranges::max(own) + 1 - count_of(given);
  }
  write(done, end, of_text);
}

}  // namespace

GivenInputs::GivenInputs(graph::Network& network) : network_(network) {
  const graph::Program& program = network.program();
  for (std::size_t i = program.declared_inputs().size(); i < program.graph().inputs.size(); ++i) {
    if (port(i).names[0] == ir::given::rows) rows_ = i;
    if (port(i).names[0] == ir::given::marks) marks_ = i;
    if (port(i).names[0] == ir::given::positions) positions_ = i;
  }
}

void GivenInputs::check(std::span<const PromptEmbeddings> embeddings, std::int64_t prompt_size) const {
  std::int64_t end = 0;
  for (const PromptEmbeddings& given : embeddings) {
    if (!rows_) fail("the model takes no embeddings: only a folder with openvino_language_model.xml does");
    const std::int64_t width = port(*rows_).preset.get_shape().back();
    const Shape& shape = given.rows.get_shape();
    if (given.rows.get_element_type() != DataType::f32 || shape.size() != 2 || shape[0] == 0 || shape[1] != width)
      fail("embeddings must be f32 [rows, {}] with at least one row, not {}", width, describe(given.rows));
    if (given.start < 0 || given.start > prompt_size - shape[0])
      fail("{} embeddings from token {} on do not fit a prompt of {} tokens", shape[0], given.start, prompt_size);
    if (given.start < end) fail("embeddings start at token {}, before the end of those before them", given.start);
    end = given.start + shape[0];
    if (!std::ranges::all_of(std::span(given.rows.data<float>(), given.rows.get_size()),
                             [](float value) { return std::isfinite(value); })) {
      fail("the embeddings from token {} on contain NaN or infinity", given.start);
    }
    if (given.positions && !positions_) fail("embeddings cannot have positions: the model's have only one axis");
    if (given.positions) check_positions(given.positions, shape[0]);
    if (given.look_ahead != LookAhead::never) check_look_ahead(given, prompt_size);
  }
}

void GivenInputs::check_look_ahead(const PromptEmbeddings& given, std::int64_t prompt_size) const {
  const graph::Program& program = network_.program();
  if (const std::string& reason = program.graph().step_rules.cannot_share; !reason.empty())
    fail("embeddings can look ahead only in a model whose requests share steps, and here {}", reason);
  if (program.kv().state_bytes() > 0) fail("embeddings cannot look ahead in a model with recurrent layers");
  if (given.start + count_of(given) == prompt_size) fail("a token must follow embeddings that look ahead");
}

void GivenInputs::set(std::span<const GivenSpan> spans, std::span<const std::int32_t> rows) {
  if (rows_) set_rows(spans, std::ssize(rows) / 2);
  if (positions_) set_positions(spans, rows);
}

void GivenInputs::set_rows(std::span<const GivenSpan> spans, std::int64_t count) {
  Tensor rows = port(*rows_).preset, marks = port(*marks_).preset;
  const std::int64_t width = rows.get_shape().back();
  for (const GivenSpan& span : spans) {
    for (const PromptEmbeddings& given : span.embeddings) {
      const std::int64_t first = std::max(given.start, span.past);
      const std::int64_t shared = std::min(given.start + count_of(given), span.past + span.rows) - first;
      if (shared <= 0) continue;
      if (rows.get_size() == 0) {
        rows = Tensor(DataType::f32, {1, count, width});
        marks = Tensor(DataType::boolean, {1, count, 1});
      }
      const std::int64_t row = span.first_row + first - span.past;
      std::copy_n(given.rows.data<float>() + (first - given.start) * width, shared * width,
                  rows.data<float>() + row * width);
      std::fill_n(marks.data<std::uint8_t>() + row, shared, 1);
    }
  }
  network_.inputs().set(*rows_, rows);
  network_.inputs().set(*marks_, marks);
}

void GivenInputs::set_positions(std::span<const GivenSpan> spans, std::span<const std::int32_t> rows) {
  Tensor positions = port(*positions_).preset;
  if (!spans.empty()) {
    const std::size_t count = rows.size() / 2;
    positions = Tensor(positions.get_element_type(), {positions.get_shape()[0], 1, std::ssize(rows) / 2});
    for (std::size_t i = 0; i < positions.get_size(); ++i) positions.set_integer(i, rows[2 * (i % count) + 1]);
    for (const GivenSpan& span : spans) place(span, positions);
  }
  network_.inputs().set(*positions_, positions);
}

const EmbeddingKeys::Known& EmbeddingKeys::find_or_add(const PromptEmbeddings& given, Tokens tokens) {
  // Engines of one model share its cached pages.
  static std::atomic<Token> last_key = 0;
  const auto found = std::ranges::find_if(known_, [&](const Known& known) {
    return is_same(known.rows, given.rows) && is_same(known.positions, given.positions) &&
           known.look_ahead == given.look_ahead && std::ranges::equal(known.tokens, tokens);
  });
  if (found != known_.end()) {
    known_.splice(known_.begin(), known_, found);
    return known_.front();
  }
  known_.push_front({given.rows.clone(), given.positions ? given.positions.clone() : Tensor{}, given.look_ahead,
                     std::vector(tokens.begin(), tokens.end()), --last_key});
  bytes_ += given.rows.get_byte_size();
  for (; known_.size() > 1 && (bytes_ > most_bytes_ || known_.size() > most_known); known_.pop_back())
    bytes_ -= known_.back().rows.get_byte_size();
  return known_.front();
}

std::vector<Token> EmbeddingKeys::keys_of(Tokens prompt, std::span<PromptEmbeddings> embeddings) {
  std::vector keys(prompt.begin(), prompt.end());
  const std::scoped_lock lock(mutex_);
  for (PromptEmbeddings& given : embeddings) {
    const auto tokens = prompt.begin() + given.start;
    const Known& known = find_or_add(given, {tokens, tokens + count_of(given)});
    given.rows = known.rows, given.positions = known.positions;
    std::fill_n(keys.begin() + given.start, count_of(given), known.key);
  }
  return keys;
}

}  // namespace nibble::llm
