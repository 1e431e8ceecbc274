// A scheduled graph: plain data that the runtime walks from the first step to the last.
#pragma once

#include <optional>
#include <variant>

#include "ir/graph.h"
#include "schedule/loop_ir.h"

namespace firesteel {

struct Buffer {
  enum class Home : uint8_t {
    Unused,
    Input,   // the caller's tensor number `place`
    Slot,    // slot `place` of the call's scratch memory
    Tensor,  // a tensor of its own, since it is returned or passed to the dispatcher
  };

  TensorType type;
  Home home = Home::Unused;
  int place = kNone;
  Target target = Target::Cpu;
  bool keeps_address = false;  // from call to call, for the sake of CUDA graphs

  Expr bytes() const { return type.span() * byte_size(type.dtype); }
};

/// What a failed check raises.
struct Failure {
  std::string exception;
  std::string message;
};

struct Launch {
  int kernel = kNone;
  std::vector<int> buffers;  // for each of the kernel's; none for a local or a tile
  std::vector<Failure> failures;
};

/// It hands each block of its result to the epilogue. On CUDA the two are one kernel.
struct Contraction : TileSource {
  Launch epilogue;
};

struct Program;

struct DispatcherCall {
  std::string op;
  Attributes args;  // each tensor among them is a null Value, and stands for the next operand
  std::vector<View> operands;
  std::vector<int> numbers;     // the operands that stand for Python floats
  std::vector<int> mutated;     // the buffers that it writes in place
  std::vector<int> results;     // the buffers that the returned tensors become
  std::string fallback_reason;  // empty for a library call
  bool has_effects = false;
  std::vector<int> binds;
  std::vector<std::shared_ptr<const Program>> bodies;  // of a branch or a loop, whose `args` are of no use
};

struct Step {
  std::variant<Launch, Contraction, DispatcherCall> action;
  std::string device;
  std::vector<int> written;
  std::vector<Origin> origins;
  std::vector<int> allocate_before;
  std::vector<int> release_after;
  std::vector<SizeRule> rules_after;
};

/// Of its kernel or its epilogue, if it has one.
const Launch* launch_of(const Step& step);
std::string name_of(const Step& step);
/// The name, with the first few ops that are fused into it.
std::string label_of(const Step& step);
/// The buffers that it reads or writes, each once.
std::vector<int> buffers_of(const Step& step);

/// Steps from `begin` to `end` that one CUDA graph can replay.
struct Segment {
  /// A buffer that exists before the segment, or after it.
  struct Crossing {
    int buffer;
    bool is_created = false;
    bool is_written = false;
    bool is_released = false;
  };

  size_t begin;
  size_t end;
  std::vector<Crossing> boundary;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Sizes> slots;  // each is as large as the largest of its sizes, in bytes
  std::vector<Kernel> kernels;
  std::vector<std::string> kernel_texts;
  std::vector<SizeRule> first_rules;
  std::vector<Step> steps;
  std::vector<Segment> segments;
  std::vector<View> results;  // for the graph's outputs that are not written into inputs
};

/// Takes a graph of primitives, as the passes leave it.
Program schedule(const Graph& graph, const Capabilities& capabilities);

/// For people to read.
std::ostream& operator<<(std::ostream& out, const Program& program);

}  // namespace firesteel
