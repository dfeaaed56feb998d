#include "src/llm/prefix_tree.hpp"

#include <utility>

namespace nibble::llm {

PrefixNode::~PrefixNode() {
  if (!parent_) return;
  parent_->children_.erase(this);
  // Ancestors that go with it are unlinked here, since a long text is deeper than the call stack.
  for (auto next = std::move(parent_); next.use_count() == 1 && next->parent_;) {
    next->parent_->children_.erase(next.get());
    next = std::exchange(next->parent_, nullptr);
  }
}

std::shared_ptr<PrefixNode> PrefixNode::child(Tokens tokens, std::size_t groups) {
  if (const auto found = children_.find(tokens); found != children_.end()) return (*found)->shared_from_this();
  auto node = std::make_shared<PrefixNode>();
  node->pages.assign(groups, graph::no_page);
  node->tokens_.assign(tokens.begin(), tokens.end());
  children_.insert(node.get());
  node->parent_ = shared_from_this();
  return node;
}

PrefixNode::Match PrefixNode::closest_child(Tokens tokens) const {
  // In sorted order, the closest lies on either side of where these tokens would go.
  Match best;
  const auto consider = [&](PrefixNode* node) {
    const std::int64_t shared = shared_start(node->tokens_, tokens);
    if (shared > best.tokens) best = {node, shared};
  };
  const auto after = children_.lower_bound(tokens);
  if (after != children_.end()) consider(*after);
  if (after != children_.begin()) consider(*std::prev(after));
  return best;
}

}  // namespace nibble::llm
