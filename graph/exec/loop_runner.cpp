#include "graph/exec/loop_runner.hpp"

#include "graph/primitives/loop.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t most_turns = 1 << 20;
/// Waiting now and then bounds the queue, and with it how long cancelling takes.
constexpr std::int64_t turns_between_waits = 256;

}  // namespace

LoopRunner::LoopRunner(const Node& loop, Network& outer)
    : node_(loop),
      has_condition_(loop.primitive->needs().shapes_from_data),
      body_(outer.program().body(loop), outer),
      stacks_(body_.program().graph().outputs.size() - (has_condition_ ? 1 : 0)) {}

void LoopRunner::begin(const Task& task) {
  const Operands in = task.operands;
  std::size_t next = Loop::first_data_input;
  for (std::size_t input = 1; input < body_.program().declared_inputs().size(); ++input, ++next)
    body_.inputs().lend(input, *task.inputs[next], in[next].shape);
  for (std::size_t variable = 0; next < in.size(); ++variable, ++next)
    body_.state().assign(variable, *task.inputs[next], in[next].shape);
  body_.state().commit();
  turns_ = 0;
}

void LoopRunner::take_turn() {
  const std::vector<Variable>& variables = body_.program().graph().variables;
  for (std::size_t i = 0; i < variables.size(); ++i) {
    const std::optional<Shape>& shape = body_.state().shape(i);
    if (shape && !fits_declaration(*shape, variables[i].shape)) {
      fail("its body takes '{}' with shape {}, and turn {} gives it {}", variables[i].name,
           to_string(*variables[i].shape), turns_, to_string(*shape));
    }
  }
  body_.inputs().set(0, Tensor::from_integers(DataType::i64, {}, {&turns_, 1}));
  body_.enqueue();
}

void LoopRunner::collect(std::int64_t expected) {
  ocl::Stream& stream = body_.stream(node_.part);
  for (std::size_t i = 0; i < stacks_.size(); ++i) {
    Stack& stack = stacks_[i];
    const Placed& output = body_.output(i);
    if (turns_ > 0 && output.shape != stack.entry) {
      fail("an output that is joined from all turns has shape {} at first and {} in turn {}", to_string(stack.entry),
           to_string(output.shape), turns_);
    }
    stack.entry = output.shape;
    const std::size_t bytes = byte_size(body_.program().graph().outputs[i].type, stack.entry);
    const std::size_t filled = static_cast<std::size_t>(turns_) * bytes;
    if (!stack.buffer || stack.buffer.size() < filled + bytes) {
      const ocl::Buffer larger = stream.runtime().allocate(static_cast<std::size_t>(expected) * bytes);
      stream.queue().copy(stack.buffer, larger, filled);
      stack.buffer = larger;
    }
    stream.queue().copy(output.held, stack.buffer, {1, bytes, 0, 0, filled, 0});
  }
}

void LoopRunner::run(const Task& task) try {
  const Operands in = task.operands;
  const std::int64_t given = single_integer(in[Loop::turns_input], "the number of turns");
  const std::int64_t limit = given < 0 ? std::numeric_limits<std::int64_t>::max() : given;
  bool goes_on = limit > 0 && single_integer(in[Loop::start_input], "the condition") != 0;
  begin(task);
  const Graph& graph = body_.program().graph();
  const std::size_t carried = in.size() - Loop::first_data_input - (body_.program().declared_inputs().size() - 1);
  if (!goes_on && (!stacks_.empty() || carried < graph.variables.size())) {
    // Only a turn shows the shapes of what has no first value.
    take_turn();
    collect(1);
    begin(task);
  }
  while (goes_on) {
    if ((has_condition_ ? turns_ + 1 : limit) > most_turns) fail("it takes more than {} turns", most_turns);
    take_turn();
    collect(has_condition_ ? std::min(limit, 2 * turns_ + 1) : limit);
    goes_on = ++turns_ < limit && (!has_condition_ || body_.read_output(stacks_.size()).get_integer(0) != 0);
    if (turns_ % turns_between_waits == 0) body_.stream(node_.part).finish();
  }
} catch (const Error&) {
  rethrow_for(node_);
}

Placed LoopRunner::result(const Needs& wanted) {
  if (wanted.source == Needs::Source::loop_variable)
    return {&body_.state().buffer(wanted.index), *body_.state().shape(wanted.index)};
  return {&stacks_[wanted.index].buffer, joined({turns_}, stacks_[wanted.index].entry)};
}

}  // namespace nibble::graph
