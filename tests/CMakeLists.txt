find_package(GTest REQUIRED)
include(GoogleTest)

set(NIBBLE_TEST_FILES "" CACHE STRING "A regular expression for the only test files to build; empty for all")

nibble_layer(tests DEPENDS nibble_tools GTest::gmock GTest::gtest OBJECT EXCLUDE "^(fuzz|example|released)/")
if(NIBBLE_TEST_FILES)
  get_target_property(sources nibble_tests SOURCES)
  list(FILTER sources INCLUDE REGEX "/tests/(support/|${NIBBLE_TEST_FILES})")
  set_target_properties(nibble_tests PROPERTIES SOURCES "${sources}")
endif()
target_compile_options(nibble_tests PRIVATE -O0)
target_precompile_headers(nibble_tests PRIVATE support/support.hpp)
add_executable(nibble-tests)
target_link_libraries(nibble-tests PRIVATE nibble_tests GTest::gtest_main)
add_dependencies(nibble-tests nibble nibble_shared)
gtest_discover_tests(nibble-tests WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                     TEST_FILTER -DecoderKernels.*:Cuts.* PROPERTIES TIMEOUT 900)
# In one process, since they share a program that a CPU takes a minute to build.
add_test(NAME DecoderKernels COMMAND nibble-tests --gtest_filter=DecoderKernels.* WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(DecoderKernels PROPERTIES TIMEOUT 900 COST 100 SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
# PoCL then offers its device twice.
add_test(NAME Cuts COMMAND nibble-tests --gtest_filter=Cuts.* WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(Cuts PROPERTIES TIMEOUT 900 ENVIRONMENT "POCL_DEVICES=pthread pthread")

# It sees what a user's program sees. Its initialisers leave out the fields that were added later.
add_executable(released-tests EXCLUDE_FROM_ALL released/api_test.cpp released/command_test.cpp released/fixtures.cpp released/tuning_test.cpp)
target_include_directories(released-tests PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_compile_options(released-tests PRIVATE -O0 -Wno-missing-field-initializers -Wno-deprecated-declarations)
target_link_libraries(released-tests PRIVATE nibble_shared nlohmann_json::nlohmann_json GTest::gmock GTest::gtest_main)
add_dependencies(released-tests nibble)
if(NOT NIBBLE_TEST_FILES)
  add_dependencies(nibble-tests released-tests)
endif()
# In one process, which writes their language model once.
add_test(NAME Released COMMAND released-tests WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(Released PROPERTIES TIMEOUT 900)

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
