#include "base/fail.hpp"
#include "graph/onednn/call.hpp"

namespace nibble::onednn {

bool open(ocl::Device::Handle& /*device*/, bool /*gpu*/) { return false; }

Call prepare(const selector::LibraryWork& /*work*/, const ocl::Runtime& /*runtime*/, Workspace& /*workspace*/) {
  fail("this build has no oneDNN");
}

void build(const selector::LibraryWork& /*work*/, const ocl::Runtime& /*runtime*/) {
  throw ocl::BuildError("this build has no oneDNN");
}

}  // namespace nibble::onednn
