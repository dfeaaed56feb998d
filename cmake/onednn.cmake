# Adds graph/onednn/ to nibble_graph. It is built apart: it needs OpenMP, and its loops need vectorising.
if(NOT NIBBLE_ONEDNN)
  target_sources(nibble_graph PRIVATE graph/onednn/absent.cpp)
  return()
endif()

find_package(dnnl CONFIG QUIET)
if(NOT dnnl_FOUND)
  message(FATAL_ERROR "oneDNN was not found. Install it (Debian: libdnnl-dev), or configure with -DNIBBLE_ONEDNN=OFF")
endif()
find_package(OpenMP REQUIRED)

file(GLOB onednn_sources CONFIGURE_DEPENDS graph/onednn/*.cpp)
list(FILTER onednn_sources EXCLUDE REGEX "/absent.cpp$")
add_library(nibble_onednn OBJECT ${onednn_sources})
target_include_directories(nibble_onednn PRIVATE "${PROJECT_BINARY_DIR}/layers/graph")
target_link_libraries(nibble_onednn PRIVATE nibble_kernel_selector OpenCL::OpenCL DNNL::dnnl OpenMP::OpenMP_CXX)
set_source_files_properties(graph/onednn/unpack.cpp graph/onednn/weights_product.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(graph/onednn/integer_amx.cpp graph/onednn/integer_avx.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")
target_sources(nibble_graph PRIVATE $<TARGET_OBJECTS:nibble_onednn>)
target_link_libraries(nibble_graph INTERFACE $<LINK_ONLY:DNNL::dnnl> $<LINK_ONLY:OpenMP::OpenMP_CXX>)
