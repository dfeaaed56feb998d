#include "src/llm/request_cache.hpp"

#include <cstring>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "graph/primitives/shapes.hpp"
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

std::int64_t RequestCache::held_batch() const {
  return tables_.empty() || (tables_[0]->length == 0 && tables_[0]->states.empty()) ? 0 : std::ssize(tables_);
}

RequestCache::Extent RequestCache::in_pages() const {
  return tables_.empty() || tables_[0]->length == 0 ? Extent{} : Extent{std::ssize(tables_), tables_[0]->length};
}

RequestCache::Extent RequestCache::extent(std::size_t variable) const {
  const auto given = given_.find(variable);
  if (given == given_.end()) return in_pages();
  const Shape& shape = given->second.get_shape();
  return element_count(shape) == 0 ? Extent{} : Extent{shape[0], shape[2]};
}

std::optional<std::int64_t> RequestCache::length(std::size_t variable) const {
  return cache_of(variable).state ? std::nullopt : std::optional(extent(variable).length);
}

std::optional<std::pair<RequestCache::Extent, RequestCache::Extent>> RequestCache::disagreement() const {
  std::optional<Extent> first;
  for (const auto& [variable, cache] : network_.program().kv().caches) {
    if (cache.state) continue;
    if (!first) first = extent(variable);
    if (first != extent(variable)) return std::pair(*first, extent(variable));
  }
  return std::nullopt;
}

Tensor RequestCache::read_states(std::size_t variable) {
  const Shape& sizes = *cache_of(variable).state;
  const Tensor value(DataType::f32, graph::joined({held_batch()}, sizes));
  for (std::int64_t i = 0; i < held_batch(); ++i) {
    const PageTable& table = *tables_[static_cast<std::size_t>(i)];
    const auto state = table.states.find(table.length);
    if (state == table.states.end()) continue;
    const graph::HostPages contents = cache_.pool->read(variable, {state->second.get(), 1});
    std::memcpy(value.data<float>() + i * element_count(sizes), contents.bytes().data(),
                byte_size(DataType::f32, sizes));
  }
  return value;
}

/// Into new slots, since other tables may share the old ones. An empty value stands for zeros.
void RequestCache::write_states(const std::map<std::size_t, Tensor>& values, std::int64_t batch) {
  const bool are_zeros = std::ranges::all_of(values, [](const auto& entry) { return entry.second.get_size() == 0; });
  while (std::ssize(tables_) < batch) tables_.push_back(std::make_shared<PageTable>(cache_.tables));
  for (std::int64_t i = 0; const auto& table : tables_) {
    table->states.clear();
    if (are_zeros) continue;
    if (!cache_.tables.add_state(*table, table->length, true)) throw cache_.shortage(table->length);
    for (const auto& [variable, value] : values) {
      const Shape& sizes = *cache_of(variable).state;
      const graph::HostPages contents(cache_of(variable).format, 1);
      if (value.get_size() > 0)
        std::memcpy(contents.bytes().data(), value.data<float>() + i * element_count(sizes),
                    byte_size(DataType::f32, sizes));
      cache_.pool->write(variable, {table->states.at(table->length).get(), 1}, contents);
    }
    ++i;
  }
}

void RequestCache::store_caches(Extent wanted) {
  if (wanted != in_pages() || wanted.batch == 0) {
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
    const graph::KvLayout::Cache& cache = cache_of(variable);
    for (std::size_t i = 0; std::cmp_less(i, wanted.batch) && !cache.state; ++i) {
      if (!cache_.tables.make_private(*tables_[i], cache.group)) throw cache_.shortage(wanted.length);
      const std::span<const Page> pages = filled_pages(*tables_[i], cache.group);
      graph::HostPages contents(cache.format, std::ssize(pages));
      for_rows(value, i,
               [&](std::int64_t head, std::int64_t position, float* row) { contents.set(head, position, row); });
      cache_.pool->write(variable, pages, contents);
    }
  }
}

void RequestCache::store_given() {
  if (given_.empty() || disagreement()) return;
  Extent wanted;
  std::map<std::size_t, Tensor> states;
  for (const auto& [variable, cache] : network_.program().kv().caches) {
    if (!cache.state) wanted = extent(variable);
    // A slot has all layers' states, so those that stay pass through the host.
    if (cache.state) states[variable] = given_[variable] = get(variable);
  }
  std::int64_t batch = wanted.batch;
  for (const auto& [variable, value] : states) {
    const std::int64_t own = value.get_shape()[0];
    if (own > 0 && batch > 0 && own != batch) {
      fail("state '{}' holds {} sequences and another {}. Set or reset all of them alike",
           network_.program().graph().variables[variable].name, own, batch);
    }
    batch = std::max(batch, own);
  }
  store_caches(wanted);
  write_states(states, batch);
  given_.clear();
}

Tensor RequestCache::get(std::size_t variable) {
  if (given_.contains(variable)) return given_.at(variable).clone();
  const graph::KvLayout::Cache& cache = cache_of(variable);
  if (cache.state) return read_states(variable);
  const Tensor value(DataType::f32, {std::ssize(tables_), cache.format.heads, in_pages().length, cache.format.dim});
  for (std::size_t i = 0; i < tables_.size(); ++i) {
    const graph::HostPages contents = cache_.pool->read(variable, filled_pages(*tables_[i], cache.group));
    for_rows(value, i,
             [&](std::int64_t head, std::int64_t position, float* row) { contents.get(head, position, row); });
  }
  return value;
}

void RequestCache::set(std::size_t variable, const Tensor& value) {
  const graph::KvLayout::Cache& cache = cache_of(variable);
  const Shape declared =
      graph::joined({dynamic}, cache.state.value_or(Shape{cache.format.heads, dynamic, cache.format.dim}));
  if (!graph::fits_declaration(value.get_shape(), declared))
    fail("the state must have shape {}, not {}", to_string(declared), to_string(value.get_shape()));
  given_[variable] = graph::converted(value, DataType::f32).clone();
  // With recurrent states more is likely to follow, and all else waits for the inference.
  const auto& caches = network_.program().kv().caches;
  const auto is_reset = [](const auto& entry) { return entry.second.get_size() == 0; };
  if (!cache_.tables.has_states() || (given_.size() == caches.size() && std::ranges::all_of(given_, is_reset)))
    store_given();
}

void RequestCache::reset(std::size_t variable) {
  const graph::KvLayout::Cache& cache = cache_of(variable);
  set(variable,
      Tensor(DataType::f32, cache.state ? graph::joined({0}, *cache.state)
                                        : Shape{std::ssize(tables_), cache.format.heads, 0, cache.format.dim}));
}

void RequestCache::trim(std::int64_t count) {
  if (!cache_.pool) return;
  for (auto& [variable, value] : given_) {
    if (cache_of(variable).state) continue;
    const Shape shape = value.get_shape();
    const Tensor trimmed(DataType::f32, {shape[0], shape[1], shape[2] - count, shape[3]});
    const std::int64_t line = (shape[2] - count) * shape[3];
    for (std::int64_t i = 0; i < shape[0] * shape[1]; ++i)
      std::copy_n(value.data<float>() + i * shape[2] * shape[3], line, trimmed.data<float>() + i * line);
    value = trimmed;
  }
  for (const auto& table : tables_) cache_.tables.trim(*table, std::max<std::int64_t>(table->length - count, 0));
}

std::shared_ptr<PageTable>& RequestCache::only_sequence() {
  store_given();
  if (tables_.size() != 1) tables_ = {std::make_shared<PageTable>(cache_.tables)};
  return tables_[0];
}

RequestCache::Tables RequestCache::reordered(std::int64_t batch) {
  const std::int64_t held = held_batch();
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
    if (!cache_.tables.reserve(*table, past + tokens, 0, true) || !cache_.tables.add_state(*table, past + tokens, true))
      throw cache_.shortage(past + tokens);
    step.sequences.push_back({index * tokens, tokens, past, table->pages(), &table->states});
    if (mask) step.sequences.back().padding = padding_of(mask, index, past + tokens);
  }
  const auto words = std::make_shared<std::vector<std::int32_t>>(step.to_words(network_.program().kv().needs_runs));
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
  const Extent held{held_batch(), in_pages().length};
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
  for (const auto& table : tables_) {
    table->length += added;
    table->drop_earlier_states();
  }
}

}  // namespace nibble::llm
