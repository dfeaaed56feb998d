#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "graph/kv/step.hpp"

namespace nibble::llm {

using Token = std::int64_t;
using Tokens = std::span<const Token>;

/// The tokens of one page of a cached text, below those of the page before it. A path from the root spells the text, so
/// a page is found by comparing tokens, never by a hash. A node lasts while a page, a page table or a child holds it.
class PrefixNode : public std::enable_shared_from_this<PrefixNode> {
 public:
  /// A root.
  PrefixNode() = default;
  ~PrefixNode();
  PrefixNode(const PrefixNode&) = delete;
  PrefixNode& operator=(const PrefixNode&) = delete;

  /// The child with exactly these tokens. A new one has no page in any of the `groups`.
  std::shared_ptr<PrefixNode> child(Tokens tokens, std::size_t groups);

  struct Match {
    PrefixNode* node = nullptr;
    std::int64_t tokens = 0;
  };
  /// The child that shares the longest start with `tokens`; null if none shares any.
  Match closest_child(Tokens tokens) const;

  /// For each page group, the page that holds these tokens, if it is still there.
  std::vector<graph::Page> pages;

 private:
  struct ByTokens {
    using is_transparent = void;
    static Tokens of(const PrefixNode* node) { return node->tokens_; }
    static Tokens of(Tokens tokens) { return tokens; }
    bool operator()(const auto& a, const auto& b) const { return std::ranges::lexicographical_compare(of(a), of(b)); }
  };

  std::shared_ptr<PrefixNode> parent_;
  std::vector<Token> tokens_;
  std::set<PrefixNode*, ByTokens> children_;
};

inline std::int64_t shared_start(Tokens a, Tokens b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

}  // namespace nibble::llm
