#include "src/llm/request_cache.hpp"

#include <numeric>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::llm {
namespace {

/// Step::Sequence::padding, from one sequence's row of an attention mask.
std::vector<std::uint32_t> padding_of(const Tensor& mask, std::int64_t sequence, std::int64_t keys) {
  const auto* words = mask.get_element_type() == DataType::i64 ? mask.data<std::int64_t>() : nullptr;
  std::vector<std::uint32_t> bits;
  auto at = static_cast<std::size_t>(sequence * mask.get_shape()[1]);
  for (std::size_t key = 0; std::cmp_less(key, keys); ++key, ++at) {
    if (words != nullptr ? words[at] != 0 : mask.get_float(at) != 0) continue;
    bits.resize(static_cast<std::size_t>(ceil_div(keys, 32)));
    bits[key / 32] |= 1U << key % 32;
  }
  return bits;
}

/// Calls `visit(head, position, row)` for one sequence of a tensor [batch, heads, tokens, dim].
void for_rows(const Tensor& value, std::size_t sequence, const auto& visit) {
  const Shape& shape = value.get_shape();
  float* row = value.data<float>() + static_cast<std::int64_t>(sequence) * shape[1] * shape[2] * shape[3];
  for (std::int64_t head = 0; head < shape[1]; ++head) {
    for (std::int64_t position = 0; position < shape[2]; ++position, row += shape[3]) visit(head, position, row);
  }
}

std::span<const Page> filled_pages(const PageTable& table, std::size_t group) {
  return {table.pages()[group].data(), static_cast<std::size_t>(ceil_div(table.length, page_tokens))};
}

}  // namespace

RequestCache::Extent RequestCache::in_pages() const {
  return tables_.empty() || tables_[0]->length == 0 ? Extent{} : Extent{std::ssize(tables_), tables_[0]->length};
}

RequestCache::Extent RequestCache::extent(std::size_t variable) const {
  const auto given = given_.find(variable);
  if (given == given_.end()) return in_pages();
  const Shape& shape = given->second.get_shape();
  return element_count(shape) == 0 ? Extent{} : Extent{shape[0], shape[2]};
}

std::optional<std::pair<RequestCache::Extent, RequestCache::Extent>> RequestCache::disagreement() const {
  const auto& caches = network_.program().kv().caches;
  for (const auto& [variable, cache] : caches) {
    const std::pair both(extent(caches.begin()->first), extent(variable));
    if (both.first != both.second) return both;
  }
  return std::nullopt;
}

void RequestCache::store_given() {
  if (given_.empty() || disagreement()) return;
  const graph::KvLayout& layout = network_.program().kv();
  const Extent wanted = extent(given_.begin()->first);
  if (wanted != in_pages()) {
    tables_.clear();
    Tables fresh;
    while (std::ssize(fresh) < wanted.batch) {
      PageTable& table = *fresh.emplace_back(std::make_shared<PageTable>(cache_.tables));
      if (!cache_.tables.reserve(table, wanted.length, 0, true)) throw cache_.shortage(wanted.length);
      table.length = wanted.length;
    }
    tables_ = std::move(fresh);
  }
  for (const auto& [variable, value] : given_) {
    const graph::KvLayout::Cache& cache = layout.caches.at(variable);
    for (std::size_t i = 0; std::cmp_less(i, wanted.batch); ++i) {
      if (!cache_.tables.make_private(*tables_[i], cache.group)) throw cache_.shortage(wanted.length);
      const std::span<const Page> pages = filled_pages(*tables_[i], cache.group);
      graph::HostPages contents(cache.format, std::ssize(pages));
      for_rows(value, i,
               [&](std::int64_t head, std::int64_t position, float* row) { contents.set(head, position, row); });
      cache_.pool->write(variable, pages, contents);
    }
  }
  given_.clear();
}

Tensor RequestCache::get(std::size_t variable) {
  if (given_.contains(variable)) return given_.at(variable).clone();
  const graph::KvLayout::Cache& cache = network_.program().kv().caches.at(variable);
  const Tensor value(DataType::f32, {std::ssize(tables_), cache.format.heads, in_pages().length, cache.format.dim});
  for (std::size_t i = 0; i < tables_.size(); ++i) {
    const graph::HostPages contents = cache_.pool->read(variable, filled_pages(*tables_[i], cache.group));
    for_rows(value, i,
             [&](std::int64_t head, std::int64_t position, float* row) { contents.get(head, position, row); });
  }
  return value;
}

void RequestCache::set(std::size_t variable, const Tensor& value) {
  const selector::KvFormat& format = network_.program().kv().caches.at(variable).format;
  const Shape declared{dynamic, format.heads, dynamic, format.dim};
  if (!graph::fits_declaration(value.get_shape(), declared))
    fail("the state must have shape {}, not {}", to_string(declared), to_string(value.get_shape()));
  given_[variable] = graph::converted(value, DataType::f32).clone();
  store_given();
}

void RequestCache::reset(std::size_t variable) {
  const selector::KvFormat& format = network_.program().kv().caches.at(variable).format;
  set(variable, Tensor(DataType::f32, {std::ssize(tables_), format.heads, 0, format.dim}));
}

void RequestCache::trim(std::int64_t count) {
  if (!cache_.pool) return;
  for (auto& [variable, value] : given_) {
    const Shape shape = value.get_shape();
    const Tensor trimmed(DataType::f32, {shape[0], shape[1], shape[2] - count, shape[3]});
    const std::int64_t line = (shape[2] - count) * shape[3];
    for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i)
      std::copy_n(value.data<float>() + i * shape[2] * shape[3], line, trimmed.data<float>() + i * line);
    value = trimmed;
  }
  for (const auto& table : tables_) cache_.tables.trim(*table, std::max<std::int64_t>(table->length - count, 0));
}

const std::shared_ptr<PageTable>& RequestCache::only_sequence() {
  store_given();
  if (tables_.size() != 1) tables_ = {std::make_shared<PageTable>(cache_.tables)};
  return tables_[0];
}

RequestCache::Tables RequestCache::reordered(std::int64_t batch) {
  const std::int64_t held = in_pages().batch;
  const std::optional<std::size_t>& beams = network_.program().kv().beams_input;
  Tables next;
  std::vector<bool> taken(tables_.size());
  for (std::size_t i = 0; std::cmp_less(i, batch); ++i) {
    if (held == 0) {
      next.push_back(std::make_shared<PageTable>(cache_.tables));
      continue;
    }
    const std::int64_t beam = beams ? network_.inputs().tensor(*beams).get_integer(i) : static_cast<std::int64_t>(i);
    if (beam < -held || beam >= held) fail("beam {} is out of range: the KV cache holds {} sequences", beam, held);
    const auto source = static_cast<std::size_t>((beam + held) % held);
    next.push_back(taken[source] ? cache_.tables.fork(*tables_[source]) : tables_[source]);
    taken[source] = true;
  }
  return next;
}

RequestCache::Tables RequestCache::prepare(std::int64_t batch, std::int64_t tokens) {
  const std::optional<std::size_t>& padding = network_.program().kv().padding_input;
  const Tensor mask = padding ? network_.inputs().tensor(*padding) : Tensor{};
  const std::int64_t past = in_pages().length;
  if (mask && (mask.get_shape()[0] != batch || mask.get_shape()[1] < past + tokens)) {
    fail("input '{}' must have shape [{},{}], for {} tokens in the KV cache and {} new ones, not {}",
         network_.program().graph().inputs[*padding].names[0], batch, past + tokens, past, tokens,
         to_string(mask.get_shape()));
  }
  Tables next = reordered(batch);
  graph::Step step;
  for (const auto& table : next) {
    const std::int64_t index = std::ssize(step.sequences);
    if (!cache_.tables.reaches(*table, past))
      fail("the KV cache has given up the tokens behind its sliding window, so it cannot go back to {} tokens", past);
    if (!cache_.tables.reserve(*table, past + tokens, 0, true)) throw cache_.shortage(past + tokens);
    step.sequences.push_back({index * tokens, tokens, past, table->pages()});
    if (mask) step.sequences.back().padding = padding_of(mask, index, past + tokens);
  }
  const auto words = std::make_shared<std::vector<std::int32_t>>(step.to_words());
  const Tensor encoded(DataType::i32, {std::ssize(*words)}, words->data(), words);
  for (std::size_t part = 0; part < network_.program().parts(); ++part) {
    ocl::Stream& stream = network_.stream(part);
    stream.runtime().reserve(network_.step_buffer(part), std::bit_ceil(encoded.get_byte_size()));
    stream.upload(encoded, network_.step_buffer(part));
  }
  return next;
}

void RequestCache::enqueue() {
  if (const auto both = disagreement()) {
    fail("the KV caches differ: one holds {} x {} tokens and another {} x {}. Set, trim or reset all of them alike",
         both->first.batch, both->first.length, both->second.batch, both->second.length);
  }
  store_given();
  const Extent held = in_pages();
  std::optional<Tables> next;
  std::int64_t added = 0;
  try {
    network_.enqueue({held.batch, held.length, held.length,
                      [&](std::int64_t batch, std::int64_t tokens) { next = prepare(batch, added = tokens); }});
  } catch (...) {
    trim(0);
    throw;
  }
  if (!next) return;
  tables_ = std::move(*next);
  for (const auto& table : tables_) table->length += added;
}

}  // namespace nibble::llm
