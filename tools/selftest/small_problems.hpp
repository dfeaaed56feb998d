#pragma once

#include "tools/references/problem.hpp"

/// Problems for the primitives that the test suite otherwise reaches through whole models.
namespace nibble::bench {

Problem softmax_problem(std::int64_t rows, std::int64_t size);
/// floor(a / b) in f32 for all whole numbers from 1 to `largest`, and floor(sqrt(a * b)).
Problem floor_division_problem(std::int64_t largest);
Problem gather_problem(std::int64_t size, std::int64_t picks, std::int64_t inner);
/// Every other element of `size` is replaced.
Problem scatter_problem(std::int64_t size);
Problem transposition_problem(std::int64_t rows, std::int64_t columns);
Problem range_problem(std::int64_t count);
Problem search_problem(std::int64_t size, std::int64_t count);
Problem self_attention_problem(std::int64_t heads, std::int64_t tokens, std::int64_t dim);
Problem embedding_problem(const selector::WeightsFormat& format);
Problem routing_problem(const selector::ExpertRouting& routing);
/// Of random draws whose top-p leaves only the best token, which is not likely enough to be drawn without that.
Problem sample_problem(std::int64_t vocabulary);

}  // namespace nibble::bench
