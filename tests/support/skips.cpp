// If NIBBLE_TEST_MAY_SKIP is set, a test that skips fails unless that regular expression matches its name. CI sets it,
// so that a missing tool or export cannot turn a check off unnoticed.
#include <regex>

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

class UnexpectedSkips : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    const char* allowed = std::getenv("NIBBLE_TEST_MAY_SKIP");
    if (allowed == nullptr || !test.result()->Skipped()) return;
    if (!std::regex_search(fmt::format("{}.{}", test.test_suite_name(), test.name()), std::regex(allowed)))
      ADD_FAILURE() << "it skipped, and NIBBLE_TEST_MAY_SKIP does not match its name";
  }
};

// The list owns its listeners.
const bool listening = (testing::UnitTest::GetInstance()->listeners().Append(new UnexpectedSkips), true);

}  // namespace
}  // namespace nibble::test
