#pragma once

#include "src/llm/sequence.hpp"

namespace nibble::llm {

/// Guesses how sequences go on. A wrong guess costs time, and changes no token.
class Drafter {
 public:
  struct Wish {
    Sequence* sequence;
    std::int64_t tokens;
  };

  virtual ~Drafter() = default;
  /// For each of up to `most` tokens after those that the host has, the chance that a draft is right up to and
  /// including it. It is asked in every step, so it runs no model.
  virtual std::vector<double> chances(Sequence& sequence, std::int64_t most) = 0;
  /// A draft for each wish, which is shorter only if making it has failed.
  virtual std::vector<std::vector<Token>> draft(std::span<const Wish> wishes) = 0;
  /// The model has taken the first `accepted` tokens of a draft.
  virtual void judged(std::int64_t /*drafted*/, std::int64_t /*accepted*/) {}
  /// The text may have changed its kind since it was last judged.
  virtual void doubt() {}
};

/// How often guesses have lately been right.
class HitRate {
 public:
  /// It starts from a chance that counts as much as two guesses.
  explicit HitRate(double prior) : prior_(prior) {}

  void add(bool hit) { hits_ = hits_ * decay + (hit ? 1 : 0), guesses_ = guesses_ * decay + 1; }
  /// Lets the guesses so far count no more than the prior.
  void doubt() {
    const double share = prior_weight / std::max(guesses_, prior_weight);
    hits_ *= share, guesses_ *= share;
  }
  double chance() const { return (hits_ + prior_ * prior_weight) / (guesses_ + prior_weight); }

 private:
  static constexpr double decay = 0.97, prior_weight = 2;
  double prior_, hits_ = 0, guesses_ = 0;
};

}  // namespace nibble::llm
