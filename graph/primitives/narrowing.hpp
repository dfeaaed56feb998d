#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/dense/narrow.hpp"

/// What the primitives share whose tensors `keep_narrow` may leave in f16. The graph still calls a narrow tensor f32,
/// and gives it a buffer of that size.
namespace nibble::graph {

std::vector<DataType> output_types_of(selector::Forms forms);

/// `details` with the forms added, unless all are wide.
std::string with_forms(std::string details, selector::Forms forms);

/// What `Primitive::traffic` counts too much.
std::int64_t traffic_saved(selector::Forms forms, Operands in, const Shape& out);

/// Has `change` work on the plans of all kernels but the one named `except`.
void change_plans(selector::Selection& selection, std::string_view except,
                  const std::function<void(selector::Plan&)>& change);

/// Lets all kernels but that one serve the forms through conversions.
void adapt_to_forms(selector::Selection& selection, std::string_view except, selector::Forms forms,
                    selector::WideMatrix input, selector::WideMatrix output, const selector::DeviceCaps& device);

}  // namespace nibble::graph
