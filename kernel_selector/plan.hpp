#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "kernel_selector/device_caps.hpp"
#include "nibble/data_type.hpp"

namespace nibble::selector {

/// One kernel argument, by role. Whoever runs the plan supplies the buffers; an absent one is a null pointer.
struct Arg {
  enum class Kind : std::uint8_t {
    input,
    output,
    scratch,
    none,      ///< A null pointer.
    counters,  ///< `max_counters` uints that are 0 before and after every launch.
    value,     ///< `bytes`.
    table,     ///< A buffer that holds `bytes`.
    /// A buffer with the device's address of each input that `bytes` lists as uints, as ulongs. OpenCL does not promise
    /// that buffers stay in place; NVIDIA's driver and CPU runtimes keep them there. Nothing keeps one from being freed
    /// while the launch runs, as an argument would.
    addresses,
  };

  Kind kind = Kind::none;
  std::size_t index = 0;
  std::string bytes = {};

  static Arg input(std::size_t index) { return {Kind::input, index}; }
  static Arg output(std::size_t index = 0) { return {Kind::output, index}; }
  static Arg scratch(std::size_t index) { return {Kind::scratch, index}; }
  static Arg none() { return {}; }
  static Arg counters() { return {Kind::counters}; }
  static Arg table(std::span<const std::uint32_t> words, Kind kind = Kind::table) {
    return {kind, 0, std::string(reinterpret_cast<const char*>(words.data()), words.size_bytes())};
  }
  static Arg addresses(std::span<const std::uint32_t> inputs) { return table(inputs, Kind::addresses); }
  static Arg int32(std::int64_t number) { return value(static_cast<std::int32_t>(number)); }
  static Arg int64(std::int64_t number) { return value(number); }

  template <class T>
  static Arg value(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {Kind::value, 0, std::string(reinterpret_cast<const char*>(&value), sizeof(T))};
  }
};

inline constexpr std::int64_t max_counters = 4096;

/// The #define lines in front of a kernel's source. Nothing from a model but numbers goes into them.
class Defines {
 public:
  Defines& integer(std::string_view name, std::int64_t value);
  Defines& real(std::string_view name, float value);
  Defines& text(std::string_view name, std::string_view value);
  Defines& type(std::string_view name, DataType type) { return text(name, to_string(type)); }
  Defines& boolean(std::string_view name, bool value) { return integer(name, value ? 1 : 0); }
  /// Defines TYPE, and NUMBER as what sums of it are kept in.
  Defines& arithmetic(DataType element) {
    return type("TYPE", element).text("NUMBER", is_floating(element) ? "float" : "long");
  }
  /// Defines `name` only if `condition` holds.
  Defines& flag(std::string_view name, bool condition) { return condition ? integer(name, 1) : *this; }
  Defines& append(const Defines& others) {
    text_ += others.text_;
    return *this;
  }

  const std::string& str() const { return text_; }

 private:
  std::string text_;
};

/// An OpenCL C expression for the value.
std::string float_literal(float value);

/// An unsigned OpenCL type of 1 to 64 bytes.
std::string_view opaque_type(std::int64_t bytes);

/// One launch of an OpenCL kernel.
struct Launch {
  /// Starts the constants with those that every kernel expects.
  Launch(std::string_view source, const DeviceCaps& device, Tier tier, std::int64_t group_size);

  /// Sets enough work-groups for `items` work-items.
  void cover(std::int64_t items);

  /// Names the file in cl_kernels/ and the kernel function in it.
  std::string source;
  Defines defines;
  std::string build_options;
  Tier tier;
  /// The sub-group size that the source was written for and cannot demand, so that it must be checked; else 0.
  std::int64_t assumed_lanes = 0;
  /// The source has instructions of NVIDIA's sm_90a, for which `DeviceCaps::wgmma` must hold.
  bool needs_sm_90a = false;
  std::int64_t group_size;
  std::array<std::int64_t, 3> groups{1, 1, 1};
  std::vector<Arg> args;
  /// It only stores its `Arg::addresses` for a later launch, which has those inputs that are no constants as arguments.
  /// So it can be queued before they have come from another device.
  bool passes_addresses_on = false;
};

struct LibraryWork;

/// Work that oneDNN does; kernel_selector/library.hpp has its kinds.
struct LibraryCall {
  std::shared_ptr<const LibraryWork> work;
  std::vector<Arg> args;
};

/// A copy of the start of its first buffer to its second.
struct Copy {
  std::int64_t bytes;
  std::vector<Arg> args;
};

using Item = std::variant<Launch, LibraryCall, Copy>;

std::vector<Arg>& args_of(Item& item);

/// How a kernel serves one node at known shapes.
struct Plan {
  /// In the order in which they run.
  std::vector<Item> items;
  std::vector<std::int64_t> scratch_bytes = {};

  /// Valid until the next item is added.
  Launch& add(Launch launch);
  /// Adds a kernel whose work-groups along `axis` hand their results to the last of them, as handover.h describes. That
  /// takes two launches where `can_hand_over` is false.
  void add_with_handover(Launch launch, std::size_t axis, const DeviceCaps& device);
  /// Copies of the items that are launches.
  std::vector<Launch> launches() const;
  Arg add_scratch(std::int64_t bytes);
};

/// Whether the work-groups of one launch are promised to see each other's results.
bool can_hand_over(const DeviceCaps& device, Tier tier);

/// A work-group size for kernels whose items do not cooperate.
std::int64_t plain_group_size(const DeviceCaps& device);

}  // namespace nibble::selector
