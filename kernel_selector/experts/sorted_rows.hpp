#pragma once

#include "kernel_selector/experts/expert_product.hpp"

/// What the grouped products share: those that sort the rows by expert, so that a tile of them reads its matrix once.
/// cl_kernels/experts/sorted_rows.h defines the table and its terms.
namespace nibble::selector {

/// The mean number of rows of the experts that get any, if each token picks its own at random.
double rows_an_expert(const ExpertProduct& product);

/// The tiles that hold rows: the most that any routing makes, and how many to expect.
std::int64_t most_tiles(const ExpertProduct& product, std::int64_t tile_rows);
double expected_tiles(const ExpertProduct& product, std::int64_t tile_rows);

/// Empty if the rows can be sorted on this device.
std::string sort_refusal(const ExpertProduct& product, const DeviceCaps& device);

/// Whether a grouped product should replace a GEMV for each row, if it is the faster from `least_rows` an expert on.
Priority grouped_priority(const ExpertProduct& product, const DeviceCaps& device, double least_rows);

/// The constants that say which matrix and input a row has; with `tile_rows`, for sorted rows.
void define_experts(Defines& defines, const ExpertProduct& product, std::optional<std::int64_t> tile_rows = {});

/// Appends SORT_ARGUMENTS to a launch that calls sort_rows, and adds the work-groups that do so. Gives the table.
Arg add_sort(Plan& plan, Launch& launch, const ExpertProduct& product, const DeviceCaps& device,
             std::int64_t tile_rows);

/// Puts the sort in front of a fully connected kernel's plan, whose launches then take their rows from the table as
/// cl_kernels/fully_connected/fc_rows.h describes.
Plan with_sorted_rows(Plan plan, const ExpertProduct& product, const DeviceCaps& device, std::int64_t tile_rows);

}  // namespace nibble::selector
