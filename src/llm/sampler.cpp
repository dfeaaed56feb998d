#include "src/llm/sampler.hpp"

#include "kernel_selector/selection.hpp"

namespace nibble::llm {

Sampler::Sampler(ocl::Stream& stream, const selector::Sample& settings, std::span<const std::int64_t> prompt,
                 const ocl::Buffer& token, const ocl::Buffer& position)
    : stream_(stream), token_type_(settings.token_type), token_(token) {
  const ocl::Runtime& runtime = stream.runtime();
  Tensor seen(DataType::u8, {settings.vocabulary});
  for (const std::int64_t id : prompt) {
    if (id < settings.vocabulary) seen.set_integer(static_cast<std::size_t>(id), 1);
  }
  seen_ = stream.upload(seen);
  state_ = runtime.allocate(selector::sample_state_bytes);
  stream.queue().fill(state_, 0);
  const selector::Plan plan = selector::select(settings, {runtime.caps(), runtime.options().force_kernel}).plan();
  std::vector<const selector::Launch*> all;
  for (const selector::Launch& launch : plan.launches) all.push_back(&launch);
  runtime.build(all);
  for (const selector::Launch* launch : all)
    launches_.push_back(stream.bind(*launch, {{&logits_, &seen_, &state_}, {&token, &position}, {}, &position_}));
  pinned_ = runtime.allocate(sizeof(std::int64_t) * arrivals_.size(), ocl::Placement::pinned);
  slots_ = static_cast<std::int64_t*>(stream.queue().map(pinned_, pinned_.size(), true));
}

Sampler::~Sampler() {
  try {
    stream_.queue().unmap(pinned_, slots_);
    stream_.finish();
  } catch (const Error&) {
    // The device has failed, which the next call on this stream reports.
  }
  for (ocl::Stream::Bound& launch : launches_) stream_.recycle(std::move(launch));
}

void Sampler::enqueue(const ocl::Buffer& logits, std::int64_t position) {
  logits_ = logits;
  position_.length = static_cast<std::int32_t>(position);
  for (ocl::Stream::Bound& launch : launches_) launch.enqueue(stream_.queue());
  const std::size_t slot = sent_++ % arrivals_.size();
  arrivals_[slot] = stream_.queue().read(token_, slots_ + slot, byte_size(token_type_, {}));
  stream_.queue().flush();
}

std::int64_t Sampler::receive() {
  const std::size_t slot = received_++ % arrivals_.size();
  arrivals_[slot].wait();
  return Tensor(token_type_, {}, slots_ + slot).get_integer(0);
}

}  // namespace nibble::llm
