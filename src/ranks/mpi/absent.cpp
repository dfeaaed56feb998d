#include "base/fail.hpp"
#include "src/ranks/world.hpp"

namespace nibble::ranks {
namespace {

[[noreturn]] void refuse() {
  fail("this build has no MPI. Install it (Debian: libopenmpi-dev and openmpi-bin), and build Nibble again");
}

}  // namespace

bool has_mpi() { return false; }

const Place& place() { refuse(); }

void before_leaving(std::function<void()> /*action*/) { refuse(); }  // NOLINT(performance-unnecessary-value-param)

void end_all(std::string_view /*reason*/) { refuse(); }

std::vector<std::int64_t> swap_words(std::span<const std::int64_t> /*words*/) { refuse(); }

void swap_items(std::span<const Transfer> /*transfers*/) { refuse(); }

void bare_alltoallv(const Transfer& /*transfer*/) { refuse(); }

}  // namespace nibble::ranks
