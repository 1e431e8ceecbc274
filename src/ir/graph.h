// The graph IR. It holds ATen ops after tracing, and primitives after decomposition.
//
// Values are immutable, and a view is a value like any other. Only a graph's outputs write to its
// inputs. A value's strides are those that eager would give it: a hint for layout choice.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/primitive.h"

namespace firesteel {

struct Node;
class Graph;

/// The device of what a library hands to its own backward, which we pass on without a look.
inline constexpr std::string_view kOpaqueDevice = "meta";

struct TensorType : Layout {
  DType dtype = DType::F32;
  std::string device = "cpu";
  bool is_number = false;  // it stands for a Python float, and promotes as one
  // Of an input:
  bool is_aligned = true;    // it starts at a multiple of 16 bytes
  bool is_given_up = false;  // nothing else holds it, so releasing it frees it

  bool operator==(const TensorType& other) const {
    return Layout::operator==(other) && dtype == other.dtype && device == other.device &&
           is_number == other.is_number;
  }
};

struct Value {
  int id;  // dense within a graph, so side tables are vectors
  TensorType type;
  Node* producer = nullptr;  // none for an input
};

/// An argument of a node. Devices are strings, and other enums integers, as in PyTorch's schemas.
struct Attribute;
using Attributes = std::vector<Attribute>;
using Subgraph = std::shared_ptr<Graph>;

struct Attribute
    : std::variant<std::monostate, bool, Expr, double, std::string, DType, Value*, Attributes, Subgraph> {
  using variant::variant;
  Attribute(int value) : variant(Expr(value)) {}
  Attribute(int64_t value) : variant(Expr(value)) {}
  Attribute(const Sizes& sizes) : variant(Attributes(sizes.begin(), sizes.end())) {}

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(*this);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(*this);
  }
  bool is_none() const { return is<std::monostate>(); }
  Sizes sizes() const;
  std::vector<Value*> values() const;

  size_t hash() const;
  /// Reals compare by their bits: a NaN equals itself, and the two zeros differ.
  bool operator==(const Attribute& other) const;
};

/// A line of the user's program.
struct SourceLine {
  std::string file;
  int line = 0;
  std::string code;
};

/// Where a node came from.
struct Origin {
  std::shared_ptr<const SourceLine> source;
  std::string op;  // for a primitive, the ATen op that it is part of
  bool is_backward = false;
  int checkpoint = 0;  // numbers the regions whose values the user wants recomputed
};

struct Node {
  std::string op;
  Primitive primitive = Primitive::None;
  Attributes args;
  std::vector<Value*> results;
  Origin origin;
  /// Has an effect, such as drawing random numbers: it is never dropped, merged or reordered.
  bool ordered = false;
  /// Arguments that the op writes to. It works on copies, which are its last results.
  std::vector<int> mutated_args;
  /// The late sizes that it finds out: the integer that it returns, or sizes of its results.
  std::vector<int> binds;
  /// Why the op has no lowering. Empty for one that a lowering chose to leave to a library.
  std::string fallback_reason;

  Value* result() const { return results.front(); }
  Value* operand(size_t position) const { return args[position].as<Value*>(); }
  /// Where its results are, of those that we look at.
  std::string device() const;
  std::vector<Value*> operands() const;
  void replace_operands(FunctionRef<Value*(Value*)> replacement);
};

/// (predicate, graph if true, graph if false, operands)
inline constexpr std::string_view kBranchOp = "flow::cond";
/// (condition graph, body graph, operands). The results are the first operands, as the body last left them.
inline constexpr std::string_view kLoopOp = "flow::while";

/// Gives its operand, once the collective that writes it has ended.
inline constexpr std::string_view kWaitOp = "_c10d_functional::wait_tensor";
inline bool is_collective(std::string_view op) { return op.starts_with("_c10d_functional::"); }
inline bool starts_collective(std::string_view op) { return is_collective(op) && op != kWaitOp; }

/// The fallback reason of an op that the user wants run as it is, outside CUDA graphs.
inline constexpr std::string_view kSplittingOp = "it is one of splitting_ops";

/// A new tensor with exactly these strides, or the new contents of an input.
struct Output {
  Value* value;
  Sizes strides;
  Value* into_input = nullptr;
  bool has_any_layout = false;  // only our own backward reads it, so `strides` do not apply
};

class Graph {
 public:
  Value* add_input(TensorType type);
  /// Appends a node, with a new value for each type.
  Node* append(Node node, std::vector<TensorType> result_types);
  size_t value_count() const { return values_.size(); }

  Sizes symbols;  // symbol k has id k
  LateSizes late;
  size_t inherited_rules = 0;  // the first of a subgraph's rules, which the graph around it carries out
  DType default_float = DType::F32;
  std::vector<Value*> inputs;
  std::vector<std::unique_ptr<Node>> nodes;
  std::vector<Output> outputs;

 private:
  Value* add_value(TensorType type, Node* producer);

  std::vector<std::unique_ptr<Value>> values_;
};

/// "aten::add.Tensor at model.py:12 (x + y)", for messages.
std::string describe(const Origin& origin);
std::string describe(const Node& node);

/// Whether they differ at most in layout.
bool can_stand_for(const TensorType& a, const TensorType& b);
std::vector<TensorType> types_of(std::span<Value* const> values);
/// How many nodes and outputs take each value, by its id.
std::vector<int> count_uses(const Graph& graph);

}  // namespace firesteel
