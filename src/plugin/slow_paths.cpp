#include "src/plugin/slow_paths.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/text.hpp"
#include "graph/exec/region_offer.hpp"
#include "graph/passes/expanded_weights.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/weights.hpp"
#include "kernel_selector/decoder/product_cut.hpp"

namespace nibble {
namespace {

using graph::Foreseen;
using graph::Node;
using graph::Task;
using selector::Candidate;
using selector::Priority;
using selector::Selection;
using selector::WeightsFormat;
using Fc = graph::FullyConnected;

/// Null unless the node is a product with weights.
const WeightsFormat* format_of(const Node& node) {
  return node.as<Fc>() != nullptr ? &node.inputs[Fc::weights_input]->as<graph::Weights>()->format : nullptr;
}

std::string reason_against(const Selection& selection, std::string_view kernel) {
  const auto found = std::ranges::find(selection.candidates, kernel, &Candidate::kernel);
  return found != selection.candidates.end() ? found->rejected : "it is no candidate";
}

class Finder {
 public:
  Finder(const graph::Program& program, const graph::Forecast& forecast)
      : program_(program), forecast_(forecast), is_language_model_(program.graph().first_position != nullptr) {
    for (const Foreseen& foreseen : forecast) {
      if (is_language_model_ && format_of(*foreseen.task.node) != nullptr) head_ = foreseen.task.node;
    }
    std::set<int> widths;
    for (const Foreseen& foreseen : forecast) {
      const Node& node = *foreseen.task.node;
      const WeightsFormat* format = format_of(node);
      if (format == nullptr || !is_in_layer(node)) continue;
      widths.insert(bit_width(format->type));
      group_ = std::gcd(group_, format->k);
    }
    is_mixed_ = widths.size() > 1 && widths.contains(4);
  }

  std::vector<SlowPath> find() {
    check_model();
    if (!*program_.options().fusion) return paths_;
    find_repeated_constants();
    for (const Foreseen& foreseen : forecast_) {
      const Task& task = foreseen.task;
      part_ = task.node->part;
      if (task.node->as<graph::CachedAttention>() != nullptr) check_layer(task);
      if (format_of(*task.node) != nullptr) check_fusion(task);
      if (task.choice->selection.stacked) {
        check_stage(task);
        continue;
      }
      if (task.node->name.ends_with("/awq_mul"))
        add(task, "AWQ's scales take launches of their own", "the exporter could not fold them into weights",
            "export without --awq");
      format_of(*task.node) != nullptr ? check_product(task) : check_kernel(task);
    }
    return paths_;
  }

 private:
  /// Not the head or a router, which the exporter leaves in 8 bits.
  bool is_in_layer(const Node& node) const {
    return &node != head_ && std::ranges::none_of(node.users, [](const Node* user) {
      return user->as<graph::ExpertRouting>() != nullptr;
    });
  }

  void add(const Task& task, const std::string& what, const std::string& why, const std::string& remedy) {
    auto path = std::ranges::find_if(
        paths_, [&](const SlowPath& known) { return known.what == what && known.remedy == remedy; });
    if (path == paths_.end()) path = paths_.insert(path, {what, why, remedy});
    path->nodes.push_back(task.node->name);
  }

  /// Those that can take a node off its best kernel.
  std::string options_to_drop() const {
    const Options& options = program_.options();
    std::vector<std::string> given;
    if (options.precision == Precision::f32) given.emplace_back("--precision f32");
    if (options.kv_cache_type == DataType::f32) given.emplace_back("--kv-cache-type f32");
    if (!options.force_kernel.empty()) given.emplace_back("--force-kernel");
    if (!options.force_layout.empty()) given.emplace_back("--force-layout");
    if (!options.dump_tensors.empty()) given.emplace_back("--dump-tensor");
    return given.empty() ? "" : "run without " + join(given, " and ");
  }

  graph::SelectionContext defaults() const { return {{program_.device(part_)}}; }

  /// One group size serves the whole model, so it must divide every matrix.
  std::int64_t best_group() const { return group_ >= 16 ? group_ : -1; }

  std::string export_advice() const {
    const std::string options = options_to_drop();
    if (!is_language_model_) return "export with --weight-format int8" + (options.empty() ? "" : ", and " + options);
    return fmt::format("export with --weight-format int4 --group-size {}{}{}", best_group(),
                       is_mixed_ ? " --ratio 1.0" : "", options.empty() ? "" : ", and " + options);
  }

  /// Language models are usually exported in 4 bits, and others in no fewer than 8.
  WeightsFormat reexported(WeightsFormat format) const {
    format.type = is_language_model_ ? DataType::u4 : DataType::u8;
    format.group = is_language_model_ && best_group() > 0 && format.k % best_group() == 0 ? best_group() : format.k;
    format.scale_type = DataType::f16;
    format.zero_type = DataType::u8;
    format.zero = 0;
    return format;
  }

  selector::FullyConnected by_default(selector::FullyConnected fc, bool reexport) const {
    if (reexport) fc.weights = reexported(fc.weights);
    fc.precision = Precision::automatic;
    fc.weights.layout = selector::choose_layout({fc}, defaults());
    return fc;
  }

  /// Whether `other` has a better kernel. If so, and there is a remedy, that is reported.
  bool compare(const Task& task, const Selection& other, const std::string& remedy, bool without_remedy = false) {
    const Selection& own = task.choice->selection;
    if (other.winner().verdict.priority >= own.winner().verdict.priority ||
        other.winner().kernel == own.winner().kernel)
      return false;
    // Tuning may have found that it is not better here.
    if (reason_against(own, other.winner().kernel).ends_with("when tuned")) return true;
    if (!remedy.empty() || without_remedy)
      add(task, fmt::format("{} runs in place of {}", own.winner().kernel, other.winner().kernel),
          reason_against(own, other.winner().kernel), remedy);
    return true;
  }

  void check_product(const Task& task) {
    const auto select = [&](bool reexport) {
      const selector::FullyConnected fc = task.node->as<Fc>()->describe(task.operands, dynamic, Precision::automatic);
      const graph::Weights weights(by_default(fc, reexport).weights, {});
      std::vector<graph::Operand> in = task.operands;
      in[Fc::weights_input].producer = &weights;
      return task.node->primitive->select(in, task.shape, defaults());
    };
    if (compare(task, select(false), options_to_drop())) return;
    // Other kinds of model are not expected to have compressed weights.
    if (is_language_model_ || task.choice->selection.winner().verdict.priority >= Priority::general)
      compare(task, select(true), export_advice());
  }

  void check_stage(const Task& task) {
    const WeightsFormat* format = format_of(*task.node);
    if (format == nullptr || !is_in_layer(*task.node) || takes_fixed_point(*format)) return;
    const std::string given =
        format->span(32) < 32 ? fmt::format("groups of {}", format->group) : std::string(to_string(format->type));
    add(task, "the decoder widens weights to tf32",
        "its fast path takes integers in groups of a multiple of 32, not " + given,
        takes_fixed_point(reexported(*format)) ? export_advice() : "");
  }

  void check_kernel(const Task& task) {
    const Selection& own = task.choice->selection;
    if (const auto* attention = task.node->as<graph::CachedAttention>()) {
      graph::CachedAttention usual = *attention;
      if (usual.fixed.cache_type == DataType::f32) usual.fixed.cache_type = DataType::f16;
      if (compare(task, usual.select(task.operands, task.shape, defaults()), options_to_drop())) return;
      usual.fixed.head_dim = usual.fixed.value_dim = 128;
      if (compare(task, usual.select(task.operands, task.shape, defaults()), "", true)) return;
    } else if (!options_to_drop().empty() &&
               compare(task, task.node->primitive->select(task.operands, task.shape, defaults()), options_to_drop())) {
      return;
    }
    if (own.winner().verdict.priority != Priority::reference || own.candidates.size() < 2 || own.candidates[1].verdict)
      return;
    std::vector<std::string> refusals;
    for (const Candidate& candidate : std::span(own.candidates).subspan(1))
      refusals.push_back(fmt::format("{}: {}", candidate.kernel, candidate.rejected));
    add(task, fmt::format("the reference kernel {} runs", own.winner().kernel), join(refusals, "; "), "");
  }

  void check_fusion(const Task& task) {
    const Node& node = *task.node;
    const WeightsFormat& format = *format_of(node);
    if (format.experts > 0 && !node.input(Fc::experts_input) && is_language_model_)
      add(task, "every expert is computed for every token", "the routing was not recognised", "");
    for (const Node* sibling : node.inputs[Fc::x_input]->users) {
      const WeightsFormat* other = format_of(*sibling);
      if (!is_mixed_ || other == nullptr || other->experts != format.experts || other->type == format.type ||
          !is_in_layer(*sibling) || !is_in_layer(node))
        continue;
      return add(task,
                 task.choice->selection.stacked ? "products of one input take a stage each"
                                                : "products of one input take a launch each",
                 fmt::format("their weights differ in type, {} and {}", to_string(format.type), to_string(other->type)),
                 "export with --ratio 1.0");
    }
  }

  /// Whether one kernel decodes the whole layer, on a device that has one.
  void check_layer(const Task& attention) {
    const selector::DeviceCaps& device = program_.device(part_);
    const std::int64_t rows = attention.shape[0] * attention.shape[1];
    const bool few_rows = attention.shape[0] > 0 && rows > 0 && rows <= selector::Decoder::most_rows;
    if (attention.choice->selection.stacked || !few_rows || selector::decoder_local_memory(device) == 0) return;
    const auto* whole = kernels(selector::Decoder{}).front();
    const std::string what = fmt::format("each node of a layer takes a launch, in place of {}", whole->name);
    const graph::Region* region = program_.region_of(*attention.node);
    if (region == nullptr) return add(attention, what, "attention shares no region with a product", "");
    if (!region_remedies_.contains(region))
      region_remedies_[region] = would_run(*region, false)  ? options_to_drop()
                                 : would_run(*region, true) ? export_advice()
                                                            : "";
    add(attention, what, reason_against(attention.choice->selection, whole->name), region_remedies_.at(region));
  }

  /// Whether one kernel would serve the region without the user's options, or with other weights too.
  bool would_run(const graph::Region& region, bool reexport) const {
    std::vector<const Task*> tasks = tasks_of(forecast_);
    std::erase_if(tasks, [&](const Task* task) {
      return !std::ranges::binary_search(region.nodes, task->node->index, {}, &Node::index) ||
             program_.nodes()[task->node->index] != task->node;
    });
    selector::Decoder decoder = describe_region(tasks);
    for (selector::Decoder::Node& node : decoder.body) {
      if (auto* fc = std::get_if<selector::FullyConnected>(&node.params)) *fc = by_default(*fc, reexport);
      if (auto* product = std::get_if<selector::ExpertProduct>(&node.params))
        product->each = by_default(product->each, reexport);
      auto* attention = std::get_if<selector::Attention>(&node.params);
      if (attention != nullptr && attention->cache_type == DataType::f32) attention->cache_type = DataType::f16;
    }
    return bool(kernels(decoder).front()->accepts(decoder, program_.device(part_)));
  }

  /// Weights in a form that no kernel reads are expanded by plain operations.
  void find_repeated_constants() {
    std::set<const Node*> constants;
    for (const Node* node : program_.nodes()) {
      const graph::Needs::Source source = node->primitive->needs().source;
      const auto is_constant = [&](graph::Value input) { return !input || constants.contains(input.node); };
      if (source == graph::Needs::Source::constant ||
          (source == graph::Needs::Source::kernels && std::ranges::all_of(node->inputs, is_constant)))
        constants.insert(node);
    }
    for (const Foreseen& foreseen : forecast_) {
      if (constants.contains(foreseen.task.node))
        add(foreseen.task, "constants are computed again in every inference",
            "they are no weights in a known form, and too large to fold",
            "export with --weight-format int4, int8, nf4, mxfp4 or fp16");
    }
  }

  void check_model() {
    const graph::Graph& graph = program_.graph();
    const selector::DeviceCaps& device = program_.device();
    if (device.gpu && device.tier() == selector::Tier::portable)
      paths_.push_back({"only portable kernels run", "the driver offers neither sub-groups nor inline PTX", ""});
    for (const graph::ExpandedWeights& weights : graph.expanded_weights) {
      paths_.push_back({"compressed weights are expanded to f32: " + describe(weights),
                        "only MatMul and Gather read them as they are, with scales for rows or for groups of columns",
                        ""});
    }
    if (!*program_.options().fusion)
      return paths_.push_back({"nothing is fused", "the graph runs as the file spells it", "run without --no-fusion"});
    const auto is_past = [](const graph::Port& port) { return port.names[0].starts_with("past_key_values"); };
    if (std::ranges::any_of(program_.declared_inputs(), is_past))
      paths_.push_back({"the KV cache goes through the host in every inference", "it is among the inputs and outputs",
                        "export without --disable-stateful"});
    const graph::StepRules& rules = graph.step_rules;
    if (!is_language_model_) return;
    if (!rules.cannot_cut.empty()) {
      paths_.push_back({"each token takes an inference over the whole text", rules.cannot_cut, ""});
    } else if (!rules.cannot_share.empty()) {
      paths_.push_back({"requests take turns, and share no steps", rules.cannot_share, ""});
    }
  }

  const graph::Program& program_;
  const graph::Forecast& forecast_;
  /// Of the node that is being checked.
  std::size_t part_ = 0;
  bool is_language_model_, is_mixed_ = false;
  const Node* head_ = nullptr;
  std::int64_t group_ = 128;
  std::map<const graph::Region*, std::string> region_remedies_;
  std::vector<SlowPath> paths_;
};

}  // namespace

std::vector<SlowPath> find_slow_paths(const graph::Program& program, const graph::Forecast& forecast) {
  return Finder(program, forecast).find();
}

}  // namespace nibble
