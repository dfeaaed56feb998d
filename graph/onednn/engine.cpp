#include "graph/onednn/engine.hpp"

#include <thread>

#include "base/fail.hpp"
#include "graph/ocl/api.hpp"

#if DNNL_GPU_RUNTIME == DNNL_RUNTIME_OCL
#include <oneapi/dnnl/dnnl_ocl.hpp>
#define NIBBLE_ONEDNN_INTEROP
#endif

namespace nibble::onednn {
namespace {

bool is_gpu(const dnnl::engine& engine) { return engine.get_kind() == dnnl::engine::kind::gpu; }

/// OpenMP's idle threads spin for milliseconds, on the very cores that our kernels need next. GNU's runtime cuts that
/// short once it has more threads than cores, so this gives it one more, which sleeps for good.
void keep_openmp_from_spinning() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::thread([] {
      std::atomic<int> arrived = 0;
#pragma omp parallel num_threads(2)
      ++arrived;
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }).detach();
  });
}

template <class Failure, class Action>
auto with_our_errors(const Action& action) try {
  return action();
} catch (const dnnl::error& error) {
  if (error.status == dnnl_out_of_memory) throw OutOfMemory(fmt::format("oneDNN is out of memory: {}", error.what()));
  const dnnl::version_t& version = *dnnl::version();
  throw Failure(fmt::format("oneDNN {}.{} reports: {} (status {})", version.major, version.minor, error.what(),
                            static_cast<int>(error.status)));
}

Call build_call(const selector::LibraryWork& work, const ocl::Runtime& runtime, Workspace* workspace) {
  const auto* engine = static_cast<const dnnl::engine*>(runtime.device().handle().library.get());
  if (engine == nullptr) throw ocl::BuildError(fmt::format("oneDNN does not run on {}", runtime.caps().name));
  if (!is_gpu(*engine)) keep_openmp_from_spinning();
  const Context context{*engine, runtime, workspace};
  return with_our_errors<ocl::BuildError>(
      [&] { return std::visit([&](const auto& kind) { return prepare(kind, context); }, work.kind); });
}

}  // namespace

bool open(ocl::Device::Handle& device, bool gpu) try {
  if (!gpu) device.library = std::make_shared<dnnl::engine>(dnnl::engine::kind::cpu, 0);
#ifdef NIBBLE_ONEDNN_INTEROP
  constexpr cl_uint intel = 0x8086;
  cl_uint vendor = 0;
  ocl::check(device.device.getInfo(CL_DEVICE_VENDOR_ID, &vendor), "query the device");
  if (gpu && vendor == intel)
    device.library = std::make_shared<dnnl::engine>(dnnl::ocl_interop::make_engine(device.device(), device.context()));
#endif
  return device.library != nullptr;
} catch (const dnnl::error&) {
  return false;
}

Call prepare(const selector::LibraryWork& work, const ocl::Runtime& runtime, Workspace& workspace) {
  const Call inner = build_call(work, runtime, &workspace);
  return [inner](ocl::Queue& queue, Buffers buffers) { with_our_errors<Error>([&] { inner(queue, buffers); }); };
}

// oneDNN caches its primitives, so `prepare` does not build them again.
void build(const selector::LibraryWork& work, const ocl::Runtime& runtime) { build_call(work, runtime, nullptr); }

const ocl::Buffer* Context::reserve(std::size_t slot, std::size_t bytes) const {
  if (workspace == nullptr) return nullptr;
  ocl::Buffer& buffer = workspace->at(slot);
  if (bytes > buffer.size()) buffer = runtime.allocate(bytes);
  return bytes > 0 ? &buffer : nullptr;
}

dnnl::primitive_attr with_own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Loan::Loan(const dnnl::engine& engine, ocl::Queue& queue, std::vector<const ocl::Buffer*> buffers, std::size_t inputs)
    : engine_(engine), queue_(queue), buffers_(std::move(buffers)), inputs_(inputs) {
#ifdef NIBBLE_ONEDNN_INTEROP
  if (is_gpu(engine)) stream_ = dnnl::ocl_interop::make_stream(engine, queue.handle().queue());
#endif
  if (is_gpu(engine)) return;
  stream_ = dnnl::stream(engine);
  pointers_ = queue.map(buffers_, inputs);
}

Loan::~Loan() {
  try {
    end();
  } catch (const std::exception&) {
    // Another failure is on its way already.
  }
}

dnnl::memory Loan::memory(std::size_t buffer, const Layout& layout) const {
  if (buffers_[buffer] == nullptr) return {Layout(), engine_, DNNL_MEMORY_NONE};
#ifdef NIBBLE_ONEDNN_INTEROP
  if (is_gpu(engine_)) return dnnl::ocl_interop::make_memory(layout, engine_, buffers_[buffer]->handle->buffer());
#endif
  return {layout, engine_, pointers_[buffer]};
}

void Loan::end() {
  const std::vector<void*> pointers = std::exchange(pointers_, {});
  if (pointers.empty()) return;
  stream_.wait();
  queue_.unmap(buffers_, inputs_, pointers);
}

ocl::Buffer rearranged(const ocl::Buffer& constant, const Layout& layout, const std::function<ocl::Buffer()>& make) {
  using Copies = std::vector<std::pair<Layout, ocl::Buffer>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<void>& kept = constant.handle->rearranged;
  if (!kept) kept = std::make_shared<Copies>();
  Copies& copies = *static_cast<Copies*>(kept.get());
  for (const auto& [known, copy] : copies) {
    if (known == layout) return copy;
  }
  return copies.emplace_back(layout, make()).second;
}

}  // namespace nibble::onednn
