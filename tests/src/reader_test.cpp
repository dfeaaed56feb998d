#include <regex>

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

class Reader : public testing::Test {
 protected:
  void edit(const std::string& pattern, const std::string& replacement) {
    write_file(xml, std::regex_replace(original, std::regex(pattern), replacement));
  }
  std::string error() {
    return error_of([&] { Core().explain(folder); });
  }
  Floats result() { return infer(folder, {floats({2}, {1, 2})}).to_floats(); }

  fs::path folder = write_model([](IrBuilder& ir) {
    return std::vector{ir.op("Add", {ir.parameter("x", f32, "2"), ir.constant(floats({2}, {10, 20}))})};
  });
  const fs::path xml = folder / "openvino_model.xml";
  const fs::path bin = folder / "openvino_model.bin";
  const std::string original = read_file(xml);
};

TEST_F(Reader, TakesFilesAsPeopleSaveThem) {
  std::string utf16 = "\xff\xfe";
  for (const char c : original) utf16 += {c, '\0'};
  for (const std::string& text :
       {"\xef\xbb\xbf" + original, std::regex_replace(original, std::regex("\n"), "\r\n<!-- note -->"), utf16}) {
    write_file(xml, text);
    EXPECT_THAT(result(), ElementsAre(11, 22));
  }
  const fs::path moved = scratch_folder() / "Tèst 模型 v1.5";
  fs::rename(std::exchange(folder, moved), moved);
  EXPECT_THAT(result(), ElementsAre(11, 22));
}

TEST_F(Reader, TakesEverySpellingOfShapesTypesAndNames) {
  for (const char* shape : {"?", "-1", "1..10", "2..", "..7", "..."}) {
    edit(R"(f32" shape="2" />)", std::string("f32\" shape=\"") + shape + "\" />");
    EXPECT_THAT(result(), ElementsAre(11, 22)) << shape;
  }
  edit(R"(type="Add")", R"(type="aDD")");
  EXPECT_THAT(result(), ElementsAre(11, 22));
  edit(R"(names="x")", R"(names="a\,b,c")");
  EXPECT_THAT(Core().compile_model(folder).inputs()[0].names, ElementsAre("a,b", "c"));
  edit(R"re( (output_)?names="."|(version=")11)re", "$2");
  write_file(xml, std::regex_replace(read_file(xml), std::regex(R"(version="")"), R"(version="10")"));
  EXPECT_THAT(Core().compile_model(folder).inputs()[0].names, ElementsAre("x"));
  EXPECT_THAT(Core().compile_model(folder).outputs()[0].names, ElementsAre("output_0", "Add_2"));
}

TEST_F(Reader, CallsPortsOfVersion10AfterTheirLayersToo) {
  folder = write_model([](IrBuilder& ir) {
    const Port x = ir.named(ir.parameter("x", f32, "2"), "data");
    ir.result(ir.named(ir.op("Negative", {x}), "prob"), "");
    ir.result(ir.named(ir.op("Split", {x, ir.scalar(0, i64)}, {{"num_splits", "2"}}, 2), "halves").next(), "");
    ir.result(ir.named(ir.op("Abs", {x}), "y"), "");
    return std::vector{ir.named(ir.op("ReLU", {x}), "last")};
  });
  const fs::path file = folder / "openvino_model.xml";
  write_file(file, std::regex_replace(read_file(file), std::regex(R"(version="11")"), R"(version="10")"));
  const CompiledModel model = Core().compile_model(file);
  EXPECT_THAT(model.inputs()[0].names, ElementsAre("x", "data"));
  EXPECT_THAT(model.outputs()[1].names, ElementsAre("output_1", "halves.1"));
  EXPECT_THAT(model.outputs()[2].names, ElementsAre("output_2"));
  EXPECT_THAT(model.outputs()[3].names, ElementsAre("y", "last"));
  InferRequest request = model.create_infer_request();
  request.set_tensor("data", floats({2}, {1, 2}));
  request.infer();
  for (const char* name : {"prob", "output_0"}) EXPECT_THAT(request.get_tensor(name).to_floats(), ElementsAre(-1, -2));
}

TEST_F(Reader, SaysWhatAModelOfAnotherFormatIs) {
  const auto advice = [](const fs::path& path) { return error_of([&] { Core().compile_model(path); }); };
  const auto made = [](const fs::path& path, std::string_view bytes) {
    write_file(path, bytes);
    return path;
  };
  EXPECT_THAT(advice(made(folder / "model.GGUF", "")), AllOf(HasSubstr("a GGUF file"), HasSubstr("optimum-cli export"),
                                                             HasSubstr("beside it: " + xml.string())));
  EXPECT_THAT(advice(made(folder / "sha256-0123", "GGUF\3")), HasSubstr("a GGUF file"));
  EXPECT_THAT(advice(bin), HasSubstr("give its graph, " + xml.string()));
  EXPECT_THAT(result(), ElementsAre(11, 22));

  const fs::path onnx = made(scratch_folder() / "it's.onnx", "\b\7");
  for (const fs::path& path : {onnx, onnx.parent_path()})
    EXPECT_THAT(advice(path), AllOf(HasSubstr("an ONNX model"), HasSubstr("ovc '"), HasSubstr(R"(it'\''s.onnx')")));
  made(onnx.parent_path() / "encoder.xml", original);
  EXPECT_THAT(advice(onnx.parent_path()), AllOf(HasSubstr("give one of"), HasSubstr("encoder.xml")));

  const fs::path checkpoint = scratch_folder();
  made(checkpoint / "config.json", R"({"architectures": ["LlamaForCausalLM"]})");
  for (const fs::path& path : {made(checkpoint / "model.safetensors", ""), checkpoint}) {
    EXPECT_THAT(advice(path), AllOf(HasSubstr("checkpoint"),
                                    HasSubstr("-m " + quoted(checkpoint) + " --task text-generation-with-past")));
  }
}

TEST_F(Reader, TakesConstantsAtOddOffsets) {
  write_file(bin, "?" + read_file(bin));
  edit(R"(offset="0")", R"(offset="1")");
  EXPECT_THAT(result(), ElementsAre(11, 22));
}

TEST_F(Reader, NamesWhatIsWrongWithTheWeights) {
  write_file(bin, "1234567");
  EXPECT_THAT(error(),
              AllOf(HasSubstr(bin.string()), HasSubstr("has 7 bytes and the model needs 8"), HasSubstr("cut short")));
  write_file(bin, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 8\n");
  EXPECT_THAT(error(), HasSubstr("Git LFS pointer"));
  fs::remove(bin);
  EXPECT_THAT(error(), AllOf(HasSubstr(bin.string()), HasSubstr("needs 8 bytes"), HasSubstr("No such file")));
}

TEST_F(Reader, NamesWhatIsWrongWithTheGraph) {
  for (const auto& [pattern, replacement, message] : std::vector<std::array<std::string, 3>>{
           {R"(version="11")", R"(version="7")", "IR version is 7"},
           {"</layers>[^]*", "", "cut short"},
           {R"(from-layer="0" from-port="0")", R"(from-layer="2" from-port="2")", "depends on itself"},
           {R"(from-layer="0")", R"(from-layer="9")", "layer 9, output port 0, which does not exist"},
           {R"(<edge from-layer="0".*)", "", "has no edge"},
           {R"(layer id="1")", R"(layer id="0")", "two layers have the id 0"},
           {R"(offset="0")", R"(offset="-4")", "no valid offset"},
           {R"(shape="2" size)", R"(shape="4611686018427387904,4" size)", "is not valid"},
           {R"(shape="2" size)", R"(shape="3" size)", "takes 12 bytes"},
           {R"(shape="2" />)", R"(shape="3" />)", "layer 'Add_2' (Add): shapes [3] and [2] cannot be broadcast"},
           {R"(f32" shape)", R"(string" shape)", "'string' is not supported"}}) {
    edit(pattern, replacement);
    EXPECT_THAT(error(), HasSubstr(message));
  }
}

TEST(UnsupportedOperations, AreAllListedAtOnce) {
  const fs::path path = write_model([](IrBuilder& ir) {
    return std::vector{ir.op("Frobnicate", {ir.op("Quux", {ir.op("Quux", {ir.parameter("x", f32, "1")})})})};
  });
  EXPECT_THAT(error_of([&] { Core().explain(path); }),
              AllOf(HasSubstr("Frobnicate (opset13): 1 layer"), HasSubstr("Quux (opset13): 2 layers")));
}

}  // namespace
}  // namespace nibble::test
