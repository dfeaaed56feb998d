find_package(GTest REQUIRED)
include(GoogleTest)

nibble_layer(tests DEPENDS nibble_tools GTest::gmock GTest::gtest OBJECT EXCLUDE "^(fuzz|example)/")
target_compile_options(nibble_tests PRIVATE -O0)
target_precompile_headers(nibble_tests PRIVATE support/support.hpp)
add_executable(nibble-tests)
target_link_libraries(nibble-tests PRIVATE nibble_tests GTest::gtest_main)
add_dependencies(nibble-tests nibble nibble_shared)
gtest_discover_tests(nibble-tests WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                     TEST_FILTER -DecoderKernels.* PROPERTIES TIMEOUT 900)
# In one process, since they share a program that a CPU takes a minute to build.
add_test(NAME DecoderKernels COMMAND nibble-tests --gtest_filter=DecoderKernels.* WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(DecoderKernels PROPERTIES TIMEOUT 900 SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")

# Without NIBBLE_SANITIZE the fuzzers are only listed, so that they are linted.
foreach(reader IN ITEMS ir npy)
  if(NIBBLE_SANITIZE)
    add_executable(${reader}-fuzzer fuzz/${reader}_fuzzer.cpp)
    target_link_options(${reader}-fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${reader}-fuzzer OBJECT EXCLUDE_FROM_ALL fuzz/${reader}_fuzzer.cpp)
  endif()
  target_link_libraries(${reader}-fuzzer PRIVATE nibble_src)
endforeach()
