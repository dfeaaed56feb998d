#include "kernel_selector/step_inputs/step_inputs.hpp"

namespace nibble::selector {

Plan plan(const StepInputs& inputs, const DeviceCaps& device) {
  Launch launch("step_inputs", device, Tier::portable, plain_group_size(device));
  launch.defines.type("TOKEN_TYPE", inputs.token_type).type("POSITION_TYPE", inputs.position_type);
  launch.cover(inputs.rows);
  launch.args = {Arg::input(0),          Arg::input(1), Arg::output(0), Arg::output(1), Arg::int32(inputs.rows_at),
                 Arg::int32(inputs.rows)};
  return {{launch}};
}

}  // namespace nibble::selector
