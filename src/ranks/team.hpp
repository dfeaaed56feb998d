#pragma once

#include <atomic>
#include <mutex>

#include "nibble/ranks.hpp"
#include "src/ranks/own_experts.hpp"
#include "src/ranks/row_exchange.hpp"

namespace nibble::ranks {

/// The ranks that share one model's experts, as one of them sees it. The model's program owns it.
///
/// They work in *rounds*. In each, every rank announces the layer that its rows have reached, or none. The earliest of
/// those layers is then dispatched, computed and returned. So a rank needs no rows to serve its experts, and one whose
/// inference fails or skips a layer leaves nobody waiting. A round in which no rank has rows is a *meeting*.
///
/// Rank 0 leads. The others wait in rounds, and after each meeting get an order from it, or else their dismissal.
class Team final : public graph::ExpertService {
 public:
  Team() = default;
  ~Team() override;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  /// Null unless the program is split.
  static Team* of(const graph::Program& program);

  /// Takes the loaded model.
  void attach(const CompiledModel& model);
  /// Collective, once all are attached. From then on rank 0 owes the others their dismissal.
  void begin();

  void compute(ocl::Queue& queue, const Work& work) override;

  /// Carries out an order and gives the reply. It may run inferences.
  using Obey = std::function<std::string(const std::string& order)>;
  /// On rank 0: gives each rank its order, which is not empty, obeys its own, and returns each rank's reply.
  std::vector<std::string> command(const std::vector<std::string>& orders, const Obey& obey);
  /// On the others: serves experts and obeys orders until it is dismissed.
  void follow(const Obey& obey);

  /// On rank 0.
  std::vector<RankInfo> describe() const;
  void count_request(int rank) { ++requests_[static_cast<std::size_t>(rank)]; }

 private:
  struct OnDevice {
    OnDevice(const graph::Program& program, const std::optional<ocl::Queue>& queue)
        : stream(program.runtime(), queue), experts(program, stream) {}
    ocl::Stream stream;
    OwnExperts experts;
    Leg out{stream}, back{stream};
  };
  struct Round {
    std::int64_t layer;
    /// Set if the layer's experts have failed on any rank.
    std::exception_ptr failure = {};
    /// Of the results that this rank has sent back.
    Segments returned = {};
  };

  /// Gives nothing for a meeting.
  std::optional<Round> take_round(std::int64_t layer, const Departures& departures);
  void run_experts(std::int64_t layer, const Departures& departures, const Arrivals& arrivals);
  void meet();
  std::vector<std::string> obey_and_reply(const std::string& order, const Obey& obey);
  void require_others() const;
  void dismiss();

  /// Held from a round's start to its end, and for a whole command.
  std::recursive_mutex mutex_;
  std::optional<OnDevice> device_;
  std::vector<RankInfo> infos_;
  std::vector<std::atomic<std::int64_t>> requests_;
  bool active_ = false;
};

/// Fails while a split model lives, since the other ranks then make no other collective call.
void require_no_team();

}  // namespace nibble::ranks
