#include "graph/ocl/api.hpp"

namespace nibble::ocl {

std::optional<cl::Program> from_binary(const Device::Handle& device, const std::string& binary,
                                       const std::string& options, std::string& log) {
  cl_int status = CL_SUCCESS;
  cl::Program program(device.context, {device.device}, cl::Program::Binaries{{binary.begin(), binary.end()}}, nullptr,
                      &status);
  if (status != CL_SUCCESS) return std::nullopt;
  status = program.build(device.device, options.c_str());
  check(program.getBuildInfo(device.device, CL_PROGRAM_BUILD_LOG, &log), "read a build log");
  return status == CL_SUCCESS ? std::optional(program) : std::nullopt;
}

std::string binary_of(const cl::Program& program) {
  cl::Program::Binaries binaries;
  if (program.getInfo(CL_PROGRAM_BINARIES, &binaries) != CL_SUCCESS || binaries.size() != 1) return {};
  return {binaries[0].begin(), binaries[0].end()};
}

}  // namespace nibble::ocl
