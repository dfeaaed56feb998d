#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <pugixml.hpp>

#include "nibble/tensor.hpp"

namespace nibble::models {

/// Writes a model as OpenVINO IR. Large constants are made piece by piece, so a model may be larger than memory.
class IrBuilder {
 public:
  struct Port {
    int layer = -1;
    int port = 0;

    /// A later output of the same layer.
    Port next(int step = 1) const { return {layer, port + step}; }
  };
  using Attributes = std::map<std::string, std::string>;
  using Fill = std::function<void(std::size_t, Tensor&)>;
  static constexpr std::size_t piece_size = 1 << 20;

  /// Writes openvino_model.xml and .bin in `folder`.
  explicit IrBuilder(std::filesystem::path folder);

  /// `shape` as IR spells it, such as "?,128".
  Port parameter(const std::string& name, DataType type, const std::string& shape);
  Port constant(const Tensor& tensor);
  /// `save` calls `fill` on all cores, for each piece of `piece_size` elements and its number.
  Port constant(DataType type, const Shape& shape, Fill fill);
  Port integers(const std::vector<std::int64_t>& values, DataType type = DataType::i64);
  /// A tensor of `rank` axes of size 1.
  Port scalar(double value, DataType type = DataType::f32, std::size_t rank = 0);

  Port op(const std::string& type, const std::vector<Port>& inputs, const Attributes& attributes = {}, int outputs = 1);
  Port convert(Port x, DataType type) {
    return op("Convert", {x}, {{"destination_type", std::string(to_string(type))}});
  }
  /// A Loop of `turns` turns. Its body takes the turn's number, each of `sliced` one entry at a time along `axis`, and
  /// `carried`, whose next values it returns. The loop's outputs are the last of those.
  Port loop(Port turns, const std::vector<Port>& sliced, int axis, const std::vector<Port>& carried,
            const std::function<std::vector<Port>(const std::vector<Port>&)>& body);
  /// Names the layer behind a port.
  Port named(Port port, const std::string& name);
  void result(Port port, const std::string& name);

  std::size_t constant_bytes() const { return bin_size_; }
  /// Writes both files, and returns the folder.
  std::filesystem::path save();

 private:
  struct Deferred {
    DataType type;
    std::size_t count, offset;
    Fill fill;
  };

  /// Gives a constant the next bytes of the .bin.
  Port place(DataType type, const Shape& shape);
  void write_constants(const std::filesystem::path& file) const;

  std::filesystem::path folder_;
  std::size_t bin_size_ = 0;
  /// With their offsets.
  std::vector<std::pair<std::size_t, Tensor>> small_;
  std::vector<Deferred> deferred_;
  pugi::xml_document document_;
  pugi::xml_node layers_, edges_;
  std::vector<pugi::xml_node> by_id_;
};

}  // namespace nibble::models
