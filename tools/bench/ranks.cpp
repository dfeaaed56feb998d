#include "tools/bench/ranks.hpp"

#include <cstring>

#include "base/fail.hpp"
#include "nibble/core.hpp"
#include "src/plugin/kernels_access.hpp"
#include "src/ranks/agreement.hpp"
#include "src/ranks/dispatched.hpp"
#include "tools/bench/rig.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

/// DeepSeek-V3's shape.
constexpr std::int64_t experts = 256, top_k = 8, width = 7168;
constexpr DataType row_type = DataType::bf16;
constexpr std::size_t row_bytes = 2 * width;
/// About three times what rounding the sums to bf16 gives.
constexpr double allowed_error = 5e-3;

/// One rank's tokens.
struct Tokens {
  explicit Tokens(std::int64_t count) : chosen(DataType::i32, {count, top_k}) {
    models::Random random(static_cast<std::uint64_t>(ranks::place().rank) + 1);
    rows = random.tensor(row_type, {count, width});
    weights = random.tensor(DataType::f32, {count, top_k}, 0, 1);
    for (std::int32_t* slots = chosen.data<std::int32_t>(); count-- > 0; slots += top_k) {
      for (std::int32_t* slot = slots; slot < slots + top_k;) {
        *slot = static_cast<std::int32_t>(random.integer(0, experts - 1));
        if (std::find(slots, slot, *slot) == slot) ++slot;
      }
    }
  }

  /// If each expert turns its row to the left by `turn` times its number.
  Tensor expected(std::int64_t turn) const {
    const Tensor sums(DataType::f64, rows.get_shape());
    const std::vector<double> values = rows.to_floats();
    for (std::size_t slot = 0; slot < chosen.get_size(); ++slot) {
      const std::size_t first = slot / top_k * width;
      const double weight = weights.get_float(slot);
      const auto shift = static_cast<std::size_t>(turn * chosen.get_integer(slot));
      for (std::size_t i = 0; i < width; ++i)
        sums.data<double>()[first + i] += weight * values[first + (i + shift) % width];
    }
    return sums;
  }

  Tensor rows, chosen, weights;
};

/// The experts of `Tokens::expected(1)`. A row that has met the wrong one is far off, and none is rounded.
DeviceTensor turn_rows(Kernels& kernels, const Dispatched& arrived, std::int64_t expert) {
  const Tensor rows = kernels.download(arrived.rows);
  auto* row = rows.data<std::uint16_t>();
  for (const std::int64_t count : arrived.counts) {
    for (std::int64_t i = 0; i < count; ++i, row += width) std::rotate(row, row + expert, row + width);
    ++expert;
  }
  return kernels.upload(rows);
}

/// All ranks start together, and the slowest gives the time.
double microseconds(const std::function<void()>& action) {
  const auto size = static_cast<std::size_t>(ranks::place().size);
  // After the first, which may have slept, all are awake.
  for (int i = 0; i < 2; ++i) ranks::swap_words(std::vector<std::int64_t>(size));
  const Stopwatch watch;
  action();
  const auto nanoseconds = static_cast<std::int64_t>(1e9 * watch.seconds());
  return 1e-3 * static_cast<double>(std::ranges::max(ranks::swap_words(std::vector(size, nanoseconds))));
}

/// The least that moving rows between ranks' devices takes: a copy into pinned memory, MPI_Alltoallv, and a copy back.
class BareLeg {
 public:
  BareLeg(ocl::Stream& stream, const ranks::Segments& sent, const ranks::Segments& received)
      : queue_(stream.queue()),
        sent_bytes_(static_cast<std::size_t>(sent.others) * row_bytes),
        received_bytes_(static_cast<std::size_t>(received.others) * row_bytes),
        device_(stream.runtime().allocate(std::max({sent_bytes_, received_bytes_, row_bytes}))),
        from_(stream.runtime(), queue_, device_.size()),
        to_(stream.runtime(), queue_, device_.size()),
        transfer_{from_.data(), sent.travelling(), to_.data(), received.travelling(), row_bytes} {
    queue_.fill(device_, 1);
  }

  void download() { queue_.read(device_, from_.data(), sent_bytes_).wait(); }
  void swap() const { ranks::bare_alltoallv(transfer_); }
  void upload() {
    queue_.write(device_, to_.data(), received_bytes_);
    queue_.finish();
  }
  std::size_t sent_bytes() const { return sent_bytes_; }

 private:
  ocl::Queue& queue_;
  std::size_t sent_bytes_, received_bytes_;
  ocl::Buffer device_;
  ocl::PinnedMemory from_, to_;
  ranks::Transfer transfer_;
};

Report time_dispatch(Kernels& kernels, ExpertExchange& exchange, std::int64_t count, std::int64_t iterations) {
  const Tokens tokens(count);
  const DeviceTensor rows = kernels.upload(tokens.rows);
  const DeviceTensor chosen = kernels.upload(tokens.chosen);
  const DeviceTensor weights = kernels.upload(tokens.weights);
  double error = 0;
  const auto check = [&](const DeviceTensor& sums, std::int64_t turn) {
    ranks::agree([&] {
      const double own = relative_error(kernels.download(sums), tokens.expected(turn));
      if (!(own <= allowed_error)) fail("the combine of {} tokens is wrong: the error is {:.2g}", count, own);
      error = std::max(error, own);
      return ranks::Premises{};
    });
  };
  const Dispatched first = exchange.dispatch(rows, chosen);
  check(exchange.combine(first, turn_rows(kernels, first, exchange.first_expert(ranks::place().rank)), weights), 1);

  BareLeg out(stream_of(kernels), first.routes->departures.rows, first.routes->arrivals.rows);
  BareLeg back(stream_of(kernels), first.routes->arrivals.slots, first.routes->departures.slots);
  std::optional<DeviceTensor> sums;
  const auto both_calls = [&] {
    const Dispatched arrived = exchange.dispatch(rows, chosen);
    sums = exchange.combine(arrived, arrived.rows, weights);
    kernels.finish();
  };
  // They take turns, so that a drift of the machine's speed reaches all alike. The first turn warms up.
  std::vector<double> own, bare, copies, swaps;
  for (std::int64_t i = 0; i <= iterations; ++i) {
    if (i == 1) own = bare = copies = swaps = {};
    own.push_back(microseconds(both_calls));
    bare.push_back(microseconds([&] {
      for (BareLeg* leg : {&out, &back}) leg->download(), leg->swap(), leg->upload();
    }));
    copies.push_back(microseconds([&] {
      for (BareLeg* leg : {&out, &back}) leg->download(), leg->upload();
    }));
    swaps.push_back(microseconds([&] { out.swap(), back.swap(); }));
  }
  check(*sums, 0);
  return {{"tokens", count},
          {"bytes_sent", out.sent_bytes() + back.sent_bytes()},
          {"dispatch_and_combine_us", median(own)},
          {"bare_us", median(bare)},
          {"ratio", median(own) / median(bare)},
          {"copies_us", median(copies)},
          {"alltoallv_us", median(swaps)},
          {"error", error}};
}

}  // namespace

CompiledModel load_model(const Settings& settings, const std::filesystem::path& path, const Options& options) {
  if (!settings.splits_experts) return Core().compile_model(path, settings.device, options);
  return Ranks().split_experts(path, settings.device, options).value();
}

Report report_ranks(const CompiledModel& model) {
  Report rows = Report::array();
  for (const RankInfo& rank : Ranks::describe(model)) {
    rows.push_back({{"rank", rows.size()},
                    {"host", rank.host},
                    {"device", rank.device},
                    {"expert_bytes", rank.expert_bytes},
                    {"weight_bytes", rank.weight_bytes},
                    {"requests", rank.requests}});
  }
  return rows;
}

std::string bench_dispatch(const Settings& settings, const std::vector<std::int64_t>& tokens, std::int64_t iterations) {
  constexpr std::int64_t usual_iterations = 15;
  const Ranks ranks;
  Options quiet = settings.options;
  quiet.progress = nullptr;
  std::optional<Kernels> kernels;
  ranks::agree([&] {
    kernels.emplace(ranks.own_device(settings.device), quiet);
    if (ranks.size() < 2) fail("--dispatch needs two or more ranks: start it with mpirun -n 2");
    return ranks::Premises{"--dispatch " + to_string(tokens), fmt::format("--niter {}", iterations)};
  });
  ExpertExchange exchange(*kernels, experts);
  Report report{{"device", stream_of(*kernels).runtime().caps().name},
                {"ranks", ranks.size()},
                {"shape", fmt::format("{} of {} experts, rows of {} {}", top_k, experts, width, to_string(row_type))}};
  for (const std::int64_t count : tokens)
    report["dispatch"].push_back(
        time_dispatch(*kernels, exchange, count, iterations > 0 ? iterations : usual_iterations));
  return format_report(report, settings.json);
}

}  // namespace nibble::bench
