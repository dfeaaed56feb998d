#include "graph/ocl/transfers.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using ocl::CopyRoute;
using enum ocl::Direction;

TEST(SmallCopies, TakeTheKernelOnlyWhereTheyWouldStall) {
  const auto route = [](const std::string& device, ocl::Direction direction, std::size_t bytes, bool pinned,
                        bool busy) {
    return route_small_copy(direction, bytes, pinned, described(device), [&] { return busy; });
  };
  for (const ocl::Direction direction : {upload, download}) {
    EXPECT_EQ(route("nvidia-h200", direction, 999, true, false), CopyRoute::ordinary);
    EXPECT_EQ(route("nvidia-h200", direction, 48 << 10, true, true), CopyRoute::kernel);
    EXPECT_EQ(route("nvidia-h200", direction, 99999, false, true), CopyRoute::kernel);
    EXPECT_EQ(route("intel-arc-a770", direction, 999, false, false), CopyRoute::ordinary);
  }
  EXPECT_EQ(route("nvidia-h200", upload, 999, true, true), CopyRoute::ordinary);
  EXPECT_EQ(route("nvidia-h200", upload, 51000, false, true), CopyRoute::ordinary);
  EXPECT_EQ(route("nvidia-h200", download, 999, false, false), CopyRoute::staged);
}

TEST(SmallCopies, StallOnlyBehindAnotherQueuesTransferInTheirDirection) {
  ocl::Queue busy(find_device("")), other(find_device(""));
  track_transfer(busy, upload, [&] {
    EXPECT_TRUE(copy_would_stall(other, upload));
    EXPECT_FALSE(copy_would_stall(other, download));
    EXPECT_FALSE(copy_would_stall(busy, upload));
    return busy.marker();
  });
  busy.finish();
  EXPECT_FALSE(copy_would_stall(other, upload));
}

TEST(SmallCopies, TellPinnedMemoryFromPageable) {
  const auto runtime = open_runtime("", {});
  std::optional<ocl::PinnedMemory> memory(std::in_place, *runtime, ocl::Queue(runtime->device()), 4096);
  const auto* start = static_cast<const char*>(memory->data());
  EXPECT_TRUE(ocl::is_pinned(start + 4095));
  EXPECT_FALSE(ocl::is_pinned(&memory));
  memory.reset();
  EXPECT_FALSE(ocl::is_pinned(start));
}

}  // namespace
}  // namespace nibble::test
