#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "base/text.hpp"
#include "nibble/ranks.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/ranks.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/split.hpp"
#include "tools/cli/synthetic_folder.hpp"
#include "tools/models/architecture.hpp"
#include "tools/selftest/selftest.hpp"
#include "tools/tune/tune.hpp"

namespace {

using namespace nibble;

constexpr int failure = 1;
constexpr int wrong_usage = 2;

struct Arguments {
  cli::Settings settings;
  std::string precision, small_copies, kv_cache_type, model, output_dir, ids, split;
  bool no_fusion = false, kernels = false, check = false, no_check = false;
  std::vector<std::string> inputs;
  std::vector<std::int64_t> dispatch;
  cli::DraftSettings draft;
  cli::ExplainSettings explain;
  cli::SyntheticSettings synthetic;
  bench::ModelSettings bench;
  bench::KernelSettings kernel_bench;
  bench::SelftestSettings selftest;
};

CLI::App* add_command(CLI::App& app, Arguments& a, const std::string& name, const std::string& description) {
  CLI::App* command = app.add_subcommand(name, description);
  Options& options = a.settings.options;
  command->add_option("model,-m,--model", a.model, "An .xml file, or a folder with openvino_model.xml")
      ->required(name != "bench");
  command->add_option(
      "-d,--device", a.settings.device,
      "GPU, CPU, GPU.1, ..., or a list such as GPU:6G,CPU to cut the model; default: the best GPU, else the CPU");
  command->add_option("--precision", a.precision, "auto lets matrix operands and the KV cache be 16-bit")
      ->check(CLI::IsMember({"auto", "f32"}));
  command
      ->add_option("--kv-cache-tokens", options.kv_cache_tokens,
                   "The most tokens in the KV cache, for all sequences together; default: what the device can spare")
      ->check(CLI::PositiveNumber);
  command->add_option("--kv-cache-type", a.kv_cache_type, "auto is f16, or f32 with --precision f32; u8 halves f16")
      ->check(CLI::IsMember({"auto", "f32", "f16", "u8"}));
  command->add_option("--cache-dir", options.cache_dir,
                      "For built kernels and tuning results, or 'none'; default: ~/.cache/nibble");
  command->add_option("--force-kernel", options.force_kernel, "[NODE=]KERNEL; may be repeated")
      ->allow_extra_args(false);
  command->add_option("--force-layout", options.force_layout, "The layout of all weight matrices");
  command->add_flag("--no-fusion", a.no_fusion, "Run the graph as the file spells it");
  command->add_option("--small-copies", a.small_copies, "When small copies go by kernel")
      ->check(CLI::IsMember({"auto", "always", "never"}));
  command->add_option("--device-caps", options.device_caps, "A JSON object that overrides the device's capabilities");
  command->add_option("--dump-selection", options.dump_selection,
                      "Write each inference's kernel choices to this JSON file");
  command->add_option("--dump-dir", options.dump_dir,
                      "Write the graph after each pass, and kernel sources and logs, here");
  command
      ->add_option("--dump-tensor", options.dump_tensors,
                   "Also write there the outputs of nodes whose name contains this")
      ->allow_extra_args(false);
  if (name != "run") command->add_flag("--json", a.settings.json, "Print JSON");
  return command;
}

void add_generation_options(CLI::App& command, GenerationOptions& options) {
  command.add_option("--max-new-tokens", options.max_new_tokens)->check(CLI::NonNegativeNumber)->capture_default_str();
  command.add_option("--temperature", options.temperature, "0 takes the most likely token")->capture_default_str();
  command.add_option("--top-k", options.top_k, "Draw among this many tokens; 0 for all")->capture_default_str();
  command.add_option("--top-p", options.top_p, "Draw among the fewest tokens with this much probability")
      ->capture_default_str();
  command.add_option("--repetition-penalty", options.repetition_penalty)->capture_default_str();
  command.add_option("--seed", options.seed)->capture_default_str();
  command.add_option("--prefill-chunk", options.prefill_chunk, "The most prompt tokens in one inference")
      ->capture_default_str();
}

CLI::Option* add_synthetic_options(CLI::App& command, cli::SyntheticSettings& settings) {
  CLI::Option* synthetic = command.add_option("--synthetic", settings.name,
                                              "Write a model with random weights, and keep it in MODEL if that is "
                                              "given: a Hugging Face config.json, its folder, or " +
                                                  join(models::preset_names()));
  for (CLI::Option* option :
       {command.add_option("--weight-format", settings.weight_format, "int4, nf4, mxfp4, int8, fp16 or fp32")
            ->capture_default_str(),
        command.add_flag("--sym", settings.symmetric, "No zero points"),
        command.add_option("--group-size", settings.group_size,
                           "The 4-bit weights that share a scale, or -1 for a row; default: 128"),
        command.add_option("--ratio", settings.ratio, "The share of the weights in 4 bits; the rest are int8"),
        command.add_flag("--all-layers", settings.all_layers, "4 bits for the embedding and the head too"),
        command.add_option("--layers", settings.layers, "Only the first so many layers")->check(CLI::PositiveNumber)})
    option->needs(synthetic);
  return synthetic;
}

CLI::Option* add_split_option(CLI::App& command, Arguments& a) {
  return command.add_option("--split", a.split, "Under mpirun: each rank holds a share of the experts")
      ->check(CLI::IsMember({"experts"}));
}

void define_bench(CLI::App& app, Arguments& a) {
  CLI::App* command = add_command(app, a, "bench", "Time a model, a synthetic one, or the kernels");
  CLI::Option* kernels =
      command->add_flag("--kernels", a.kernels, "Time the kernels on their own")->excludes("--model");
  command->add_option("--filter", a.kernel_bench.filters, "Only kernel cases whose family/name contains this")
      ->needs(kernels)
      ->delimiter(',');
  command->add_flag("--sweep", a.kernel_bench.sweep, "Time every setting of the chosen kernels")->needs(kernels);
  add_synthetic_options(*command, a.synthetic)->excludes(kernels);
  command->add_option("--shape,--data_shape", a.bench.shapes, "Input shapes, as NAME[1,8],OTHER[1]");
  command->add_option("--niter", a.bench.iterations, "Iterations")->check(CLI::PositiveNumber);
  command->add_option("-t,--time", a.bench.seconds, "Seconds to run for")->check(CLI::PositiveNumber);
  command->add_option("--context", a.bench.contexts, "A language model's prompt lengths, such as 16,512")
      ->delimiter(',')
      ->check(CLI::PositiveNumber)
      ->allow_extra_args(false)
      ->capture_default_str();
  command
      ->add_option(
          "--concurrency", a.bench.concurrency,
          "Also time so many requests at once in an engine, such as 1,8,32,128, with prompts of each --context")
      ->delimiter(',')
      ->check(CLI::Range(1, 4096))
      ->allow_extra_args(false);
  command->add_option("--concurrency-context", a.bench.concurrency_contexts, "Other prompt lengths for those requests")
      ->delimiter(',')
      ->check(CLI::PositiveNumber)
      ->allow_extra_args(false)
      ->needs("--concurrency");
  add_generation_options(*command, a.bench.generation);
  command->add_flag("--check", a.check, "Compare the logits with the unfused graph's; the default with --synthetic");
  command->add_flag("--no-check", a.no_check);
  command->add_flag("--beside-loading", a.bench.beside_loading,
                    "Also time tokens while another copy of the model loads");
  command->add_flag("--pc", a.bench.per_node,
                    "Show each node's kernel, median time and spread, bytes and share of the ceiling");
  command->add_option("--trace", a.bench.trace, "Write the last inference as a Chrome trace");
  add_split_option(*command, a)->excludes("--kernels", "--beside-loading");
  command
      ->add_option("--dispatch", a.dispatch,
                   "Under mpirun: time dispatch and combine for so many tokens a rank, such as 1,128,768")
      ->delimiter(',')
      ->check(CLI::Range(1, 8192))
      ->allow_extra_args(false)
      ->excludes("--model", "--synthetic", "--kernels", "--split");
  command->callback([&a] {
    if (a.model.empty() && a.synthetic.name.empty() && !a.kernels && a.dispatch.empty())
      throw CLI::RequiredError("MODEL, --synthetic, --kernels or --dispatch");
  });
}

void define_explain(CLI::App& app, Arguments& a) {
  CLI::App* command = add_command(
      app, a, "explain",
      "Show the kernels that a model gets, and what is off the tuned path; --device may be a .json description");
  CLI::Option* shape =
      command->add_option("--shape", a.explain.shapes, "NAME=1,1,3584; may be repeated")->allow_extra_args(false);
  CLI::Option* decode =
      command->add_flag("--decode", a.explain.decode, "A language model's step of one token; the summary's default")
          ->excludes(shape);
  const CLI::Range lengths(1, 1 << 22);
  command->add_option("--prefill", a.explain.prefill, "Its step for a prompt of so many tokens")
      ->check(lengths)
      ->excludes(shape, decode);
  command->add_option("--context", a.explain.context, "The tokens before that step; default: 512, or 0 with --prefill")
      ->check(CLI::Range(0, 1 << 22))
      ->excludes(shape);
  command->add_flag("--all", a.explain.all, "List every node, and why each other kernel lost");
  command->add_flag("--dot", a.explain.dot, "Print a Graphviz graph")->excludes("--json");
}

void define_selftest(CLI::App& app, Arguments& a) {
  CLI::App* command = app.add_subcommand("selftest", "Check every kernel on this device, and time the main ones");
  command->add_option("-d,--device", a.settings.device, "GPU, CPU, GPU.1, ...; default: the best GPU, else the CPU");
  command->add_option("--device-caps", a.settings.options.device_caps,
                      "A JSON object that overrides the device's capabilities");
  command->add_option("--filter", a.selftest.filters, "Only kernels whose name contains this")->delimiter(',');
  command->add_option("--time-limit", a.selftest.seconds, "In seconds")
      ->check(CLI::Range(1, 86400))
      ->capture_default_str();
  command->add_flag("--json", a.settings.json, "Print JSON");
}

void define_commands(CLI::App& app, Arguments& a) {
  app.require_subcommand(1);
  app.set_version_flag("--version", NIBBLE_VERSION);
  app.add_subcommand("devices", "List the OpenCL devices")->add_flag("--json", a.settings.json, "Print JSON");

  app.add_subcommand("operations", "List the layer types that models may use");

  const auto has_file = [](const std::string& text) {
    return text.find('=') == std::string::npos ? "write NAME=FILE.npy" : "";
  };
  CLI::App* run = add_command(app, a, "run", "Infer from .npy files");
  run->add_option("-i,--input", a.inputs, "NAME=FILE.npy; giving every input again means a further inference")
      ->allow_extra_args(false)
      ->check(has_file);
  run->add_option("-o,--output-dir", a.output_dir, "Gets N/NAME.npy for each inference and output")->required();

  CLI::App* generate = add_command(app, a, "generate", "Continue a list of token ids");
  generate->add_option("--ids", a.ids, "The prompt, as 1,2,3")->required();
  generate->add_option("--stop-ids", a.bench.generation.stop_tokens, "Tokens that end the answer")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_generation_options(*generate, a.bench.generation);
  generate
      ->add_option("--draft", a.draft.source, "Speculative decoding, with drafts from the text or from a small model")
      ->type_name("none|lookup|MODEL");
  generate->add_option("--draft-tokens", a.draft.tokens, "The tokens in each draft; default: as many as pay")
      ->check(CLI::Range(1, 7));
  add_split_option(*generate, a);

  define_explain(app, a);
  define_bench(app, a);
  define_selftest(app, a);
  add_command(app, a, "tune", "Measure a model's kernel candidates on this device, and store the winners");
}

/// The arguments last to first, as CLI11 takes them. benchmark_app's long options have one dash.
std::vector<std::string> reversed_arguments(std::span<char*> given) {
  std::vector<std::string> arguments(given.rbegin(), given.rend());
  for (std::string& argument : arguments) {
    const std::string name = argument.substr(0, argument.find('='));
    if (name == "-shape" || name == "-data_shape" || name == "-niter" || name == "-pc") argument.insert(0, "-");
  }
  return arguments;
}

/// All that a rank other than 0 does. Its failures are also rank 0's, which reports them.
int follow(const Arguments& a) try {
  if (a.dispatch.empty()) {
    cli::serve_experts(a.settings, a.model, a.synthetic);
  } else {
    bench::bench_dispatch(a.settings, a.dispatch, a.bench.iterations);
  }
  return 0;
} catch (const Error&) {
  return failure;
}

void parse_options(Arguments& a) {
  Options& options = a.settings.options;
  if (!a.precision.empty()) options.precision = parse_precision(a.precision);
  if (!a.small_copies.empty()) options.small_copies = parse_small_copies(a.small_copies);
  if (!a.kv_cache_type.empty()) options.kv_cache_type = parse_kv_cache_type(a.kv_cache_type);
  if (a.no_fusion) options.fusion = false;
  a.settings.splits_experts = !a.split.empty();
}

void execute(const std::string& command, Arguments& a) {
  if (command == "devices") return cli::list_devices(a.settings.json);
  if (command == "operations") return cli::list_operations();
  if (command == "selftest") {
    if (!bench::selftest(a.settings, a.selftest, NIBBLE_VERSION)) throw Error("the self-test did not pass");
    return;
  }
  if (command == "explain") return cli::explain(a.settings, a.model, a.explain);

  a.settings.options.progress = cli::progress_bar();
  // A benchmark names its device in the report, and counts opening it as part of the load.
  if (command != "bench") cli::announce_device(a.settings.device);
  if (command == "run") return cli::run(a.settings, a.model, a.inputs, a.output_dir);
  if (command == "generate") return cli::generate(a.settings, a.model, a.ids, a.bench.generation, a.draft);
  if (command == "tune") return fmt::print("{}", bench::tune(a.settings, a.model));
  if (a.kernels) return fmt::print("{}", bench::bench_kernels(a.settings, a.kernel_bench));
  if (!a.dispatch.empty()) return fmt::print("{}", bench::bench_dispatch(a.settings, a.dispatch, a.bench.iterations));
  std::optional<cli::SyntheticFolder> synthetic;
  a.bench.model = a.model;
  if (!a.synthetic.name.empty()) {
    a.bench.model = a.settings.splits_experts ? cli::share_synthetic(synthetic, a.synthetic, a.settings, a.model)
                                              : synthetic.emplace(a.synthetic, a.settings, a.model).path();
  }
  a.bench.name = a.synthetic.name;
  a.bench.check = !a.no_check && (a.check || synthetic);
  fmt::print("{}", bench::bench_model(a.settings, a.bench));
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Runs OpenVINO IR models on any OpenCL device.", "nibble");
  Arguments arguments;
  define_commands(app, arguments);
  try {
    app.parse(reversed_arguments(std::span(argv, static_cast<std::size_t>(argc)).subspan(1)));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : wrong_usage;
  }
  parse_options(arguments);
  if ((arguments.settings.splits_experts || !arguments.dispatch.empty()) && Ranks().rank() > 0)
    return follow(arguments);
  execute(app.get_subcommands().front()->get_name(), arguments);
  if (std::fflush(stdout) != 0) throw Error("cannot write the result to stdout");
  return 0;
} catch (const std::exception& error) {
  const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  std::fprintf(stderr, "nibble: %s\n", out_of_memory ? "out of host memory" : error.what());
  return failure;
}
