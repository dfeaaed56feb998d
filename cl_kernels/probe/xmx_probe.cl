// Compares Intel's matrix built-in, on operands that are loaded as the kernels load them, with the emulation that the
// kernels are tested with, on operands that are placed as the specification says. Small integers make both exact.
//
// One sub-group runs. It leaves in out[0] one more than the number of sums that differ.
#include "xmx.h"

INLINE float element_of_a(int row, int k) { return (row * 37 + k * k * 5 + row * k) % 61 - 30; }
INLINE float element_of_b(int k, int column) { return (k * 29 + column * column * 3 + k * column) % 53 - 26; }

KERNEL xmx_probe(global uint* out) {
  local ushort8 staged_a[XMX_A_ELEMENTS / 8];
  local int8 staged_b[XMX_B_PAIRS / 8];
  global half* stored_a = (global half*)(out + 32);
  const int lane = subgroup_lane();
  for (int i = lane; i < XMX_A_ELEMENTS; i += SUBGROUP_SIZE)
    stored_a[i] = ((local half*)staged_a)[i] = element_of_a(i / 16, i % 16);
  union {
    XmxA all;
    XmxWord at[8];
  } a;
  XmxPairs b;
  XmxSums c;
  UNROLL
  for (int i = 0; i < 8; ++i) {
    a.at[i] = SUBGROUP_SIZE == 8 ? xmx_pair(element_of_a(i, 2 * lane), element_of_a(i, 2 * lane + 1))
                                 : xmx_pair(element_of_a(i, lane), 0.0f);
    b.at[i] = xmx_pair(element_of_b(2 * i, lane), element_of_b(2 * i + 1, lane));
    ((local int*)staged_b)[i * SUBGROUP_SIZE + lane] = b.at[i];
    c.at[i] = 100 * i - lane;
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  const XmxSums expected = {xmx_emulate(a.all, b.all, c.all)};
  const XmxSums from_global = {xmx_multiply(xmx_load_a((global const ushort*)stored_a), b.all, c.all)};
  const XmxSums from_local = {xmx_multiply(xmx_load_local_a((local const ushort*)staged_a),
                                           xmx_load_local_b((local const int*)staged_b), c.all)};
  float wrong = 0.0f;
  UNROLL
  for (int i = 0; i < 8; ++i) wrong += from_global.at[i] != expected.at[i] || from_local.at[i] != expected.at[i];
  wrong = subgroup_sum(wrong);
  if (lane == 0) *out = 1 + (uint)wrong;
}
