#pragma once

#include "kernel_selector/plan.hpp"

namespace nibble::selector {

/// Fills a language model's input_ids and position_ids on the device, so that a step can be queued before the host has
/// seen the last one's tokens. cl_kernels/step_inputs/step_inputs.cl has the details.
///
/// Inputs: 32-bit words with the rows from `rows_at` on, and the last step's tokens. Outputs: tokens and positions,
/// or one of the two.
struct StepInputs {
  DataType token_type, position_type;
  std::int64_t rows_at, rows;
};

Plan plan(const StepInputs& inputs, const DeviceCaps& device);

}  // namespace nibble::selector
