#pragma once

#include <exception>

#include "src/ranks/world.hpp"

/// Collective calls for small things: messages, and the knowledge that all ranks have succeeded.
namespace nibble::ranks {

/// `messages` has one for each rank, or for the first few. Gives the one that each rank had for this one.
std::vector<std::string> swap_messages(const std::vector<std::string>& messages);

/// What a rank takes for granted, each as it would go on after "rank 1 has".
using Premises = std::vector<std::string>;

/// Every rank runs its `action`. Then all throw the first failure, if there was one, or else fail if their premises
/// differ. So no rank is left waiting for another.
void agree(const std::function<Premises()>& action);

/// For the steps between swaps that no rank can drop out of: a failure in them ends all ranks.
template <class Action>
auto without_fail(const Action& action) try {
  return action();
} catch (const std::exception& error) {
  end_all(error.what());
}

/// A failure as text that keeps its kind, and back.
std::string to_text(const std::exception_ptr& failure);
std::exception_ptr to_failure(std::string_view text, std::string_view prefix = {});

}  // namespace nibble::ranks
