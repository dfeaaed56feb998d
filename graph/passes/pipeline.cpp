#include "graph/passes/dense.hpp"
#include "graph/passes/fuse_rotation_tables.hpp"
#include "graph/passes/recurrent.hpp"

namespace nibble::graph {

void run_passes(Graph& graph, const PassSettings& settings, const std::function<void(std::string_view)>& after) {
  struct Pass {
    std::string_view name;
    void (*run)(Graph&, const PassSettings&);
    bool is_fusion;
  };
  // Weights come before folding, which would expand them, and again after it, which may make more constants.
  static constexpr Pass passes[]{
      {"recognise_weights", recognise_weights, false},
      {"pack_filters", pack_filters, true},
      {"fold_constants", fold_constants, false},
      {"recognise_folded_weights", recognise_weights, false},
      {"simplify", simplify, true},
      {"fuse_rms_norm", fuse_rms_norm, true},
      {"fuse_layer_norm", fuse_layer_norm, true},
      {"fuse_convolution", fuse_convolution, true},
      {"fuse_short_convolutions", fuse_short_convolutions, true},
      {"fuse_delta_rules", fuse_delta_rules, true},
      {"gather_rotation_angles", gather_rotation_angles, true},
      {"slice_positions", slice_positions, false},
      {"fuse_fc_activation", fuse_fc_activation, true},
      {"merge_sibling_fcs", merge_sibling_fcs, true},
      {"read_columns_in_place", read_columns_in_place, true},
      {"fuse_attention", fuse_attention, true},
      {"take_positions_from_step", take_positions_from_step, true},
      {"fuse_dense_attention", fuse_dense_attention, true},
      {"fuse_experts", fuse_experts, true},
      {"fuse_fc_norm", fuse_fc_norm, true},
      {"fuse_residuals", fuse_residuals, true},
      {"find_step_rules", find_step_rules, false},
      {"fuse_rotation_tables", fuse_rotation_tables, true},
      {"absorb_conversions", absorb_conversions, true},
      {"fuse_eltwise", fuse_eltwise, true},
      {"gather_in_place", gather_in_place, true},
      {"keep_narrow", keep_narrow, true},
      {"cut_layers", cut_layers, false},
      {"choose_layouts", choose_layouts, false},
  };
  graph.tidy();
  after("read");
  for (const Pass& pass : passes) {
    if (pass.is_fusion && !settings.fusion) continue;
    if (pass.run == cut_layers && settings.parts.empty()) continue;
    pass.run(graph, settings);
    graph.tidy();
    after(pass.name);
  }
}

}  // namespace nibble::graph
