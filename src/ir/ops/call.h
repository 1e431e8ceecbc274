#pragma once

#include <functional>

#include "ir/builder.h"
#include "ir/target.h"

namespace firesteel {

/// What takes each value of a graph, by its id.
struct Uses {
  std::vector<int> counts;  // of nodes and outputs
  std::vector<std::vector<const Node*>> readers;
};

/// One use of an ATen op: its arguments, by their position in the schema, and a builder for its
/// decomposition.
class Call : public Builder {
 public:
  /// `lowered` gives the value in `builder`'s graph for an operand of `node`.
  Call(Builder builder, const Node& node, Capabilities capabilities, FunctionRef<Value*(Value*)> lowered,
       const Uses* uses = nullptr)
      : Builder(std::move(builder)),
        node_(node),
        capabilities_(capabilities),
        lowered_(lowered),
        uses_(uses) {}

  const Node& node() const { return node_; }
  const Capabilities& capabilities() const { return capabilities_; }
  /// Chooses the lowering. What eager returns depends on `on_cpu` instead.
  bool generates_cuda() const { return capabilities_.target_for(device()) == Target::Cuda; }
  bool needs_result(size_t position) const {
    return uses_ == nullptr || uses_->counts[node_.results[position]->id] > 0;
  }
  std::span<const Node* const> readers_of(const Value* traced) const {
    return uses_ == nullptr ? std::span<const Node* const>() : uses_->readers[traced->id];
  }
  const Attribute& arg(size_t position) const;
  bool has(size_t position) const { return position < node_.args.size() && !arg(position).is_none(); }
  bool is_tensor(size_t position) const {
    return has(position) && arg(position).is<Value*>() && !node_.operand(position)->type.is_number;
  }
  /// A Python float, whether it is fixed or changes.
  bool is_real(size_t position) const;

  /// The operand's type, with the strides that it has in eager.
  const TensorType& type(size_t position) const;
  Tensor tensor(const Attribute& attribute);
  Tensor on_own_device(const Attribute& attribute) { return wrap(lowered_(attribute.as<Value*>())); }
  Tensor tensor(int position) { return tensor(arg(position)); }
  Tensors tensors(size_t position);
  /// A tensor of floats, in the type that they are computed in.
  Tensor floats(int position);
  /// A tensor or a number, as `dtype`. A number that is out of range is left to PyTorch.
  Tensor operand(int position, DType dtype);
  /// The arguments again, for a library call that needs its operands in eager's layout.
  Attributes args_in_eager_layout();
  /// Leaves the whole op to PyTorch, with the result types that it was traced with.
  Tensors by_library() { return by_library_with(args_in_eager_layout()); }
  Tensors by_library_with(Attributes args);

  Expr integer(size_t position) const;
  /// Specialises the program if the integer is symbolic.
  int64_t fixed(size_t position) const { return assume().specialize(integer(position)); }
  Sizes sizes(size_t position) const;
  /// A list in which one entry stands for all, as in `kernel_size`.
  Sizes per_dim(size_t position, int count) const;
  double real(size_t position) const;
  bool flag(size_t position) const { return has(position) && arg(position).as<bool>(); }
  std::string text(size_t position) const { return has(position) ? arg(position).as<std::string>() : ""; }
  DType dtype_or(size_t position, DType otherwise) const;
  MemoryFormat format_or(size_t position, MemoryFormat otherwise) const;
  int dim(size_t position, int rank) const { return wrap_dim(fixed(position), rank); }
  /// A dimension or a list of them, in the order given.
  Dims dims(size_t position, int rank) const;

  static int wrap_dim(int64_t dim, int rank);

 private:
  const Node& node_;
  Capabilities capabilities_;
  FunctionRef<Value*(Value*)> lowered_;
  const Uses* uses_;
};

DType promote(DType a, DType b);
/// PyTorch's type promotion over tensors and numbers. Absent arguments are skipped.
DType result_type(const Call& call, std::span<const int> positions);

}  // namespace firesteel
