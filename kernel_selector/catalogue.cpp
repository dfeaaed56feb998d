#include "kernel_selector/catalogue.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "kernel_selector/attention/attention.hpp"
#include "kernel_selector/convolution/convolution.hpp"
#include "kernel_selector/copy/strided_copy.hpp"
#include "kernel_selector/cumulative_sum/cumulative_sum.hpp"
#include "kernel_selector/decoder/decoder.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"
#include "kernel_selector/experts/experts.hpp"
#include "kernel_selector/fully_connected/fully_connected.hpp"
#include "kernel_selector/gather/gather.hpp"
#include "kernel_selector/layer_norm/layer_norm.hpp"
#include "kernel_selector/matmul/matmul.hpp"
#include "kernel_selector/pool/pool.hpp"
#include "kernel_selector/range/range.hpp"
#include "kernel_selector/reduce/reduce.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"
#include "kernel_selector/sample/sample.hpp"
#include "kernel_selector/scatter/scatter.hpp"
#include "kernel_selector/search_sorted/search_sorted.hpp"
#include "kernel_selector/softmax/softmax.hpp"
#include "kernel_selector/weights/embedding.hpp"

namespace nibble::selector {
namespace {

template <class... Params>
std::vector<std::string> names_of() {
  std::vector<std::string> names;
  const auto add = [&](auto list) {
    for (const auto* kernel : list) names.emplace_back(kernel->name);
  };
  (add(kernels(Params{})), ...);
  return names;
}

}  // namespace

std::vector<std::string> kernel_names() {
  return names_of<FullyConnected, Attention, RmsNorm, Reduce, TopK, ExpertRouting, ExpertCombine, Embedding, Eltwise,
                  StridedCopy, Gather, Scatter, Range, Softmax, MatMul, Sample, Pick, Convolution, Pool, LayerNorm,
                  CumulativeSum, SearchSorted, Decoder>();
}

void check_kernel_name(const std::string& name) {
  const std::vector<std::string> known = kernel_names();
  if (name != "reference" && std::ranges::count(known, name) == 0)
    fail("there is no kernel '{}'; the kernels are {}", name, join(known));
}

}  // namespace nibble::selector
