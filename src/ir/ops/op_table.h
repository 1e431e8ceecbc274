// One definition for each ATen op that is compiled natively.
//
// An op is its decomposition into primitives, plus the rule for its strides. Result sizes and
// dtypes are read off the decomposition, so shape rules and code cannot disagree. A decomposition
// throws Unsupported for arguments that it does not handle, and the op is left to the dispatcher.
#pragma once

#include <functional>
#include <unordered_map>

#include "ir/ops/call.h"

namespace firesteel {

struct Results : Tensors {
  Results(Tensor only) : Tensors{only} {}
  Results(Tensors all) : Tensors(std::move(all)) {}
  Results(std::initializer_list<Tensor> all) : Tensors(all) {}
};

using Decomposition = std::function<Results(Call&)>;
/// The strides that eager gives a result of these sizes.
using StrideRule = std::function<Sizes(Call&, const Sizes&)>;
/// The layouts of a view op's results, in the storage of its first argument.
using ViewRule = std::function<std::vector<Layout>(Call&, Layout)>;

using TypeRule = std::function<std::vector<TensorType>(Call&)>;

struct OpDef {
  Decomposition decompose;
  StrideRule strides;
  ViewRule view;
  /// PyTorch has a tuned kernel for it. Without `types`, its fake tensors give the result types.
  bool is_library = false;
  TypeRule types;
  /// It takes a seed and its own number after the schema's arguments.
  bool is_random = false;
};

namespace strides {
Sizes contiguous(Call& call, const Sizes& sizes);
/// As TensorIterator lays out the result of all tensor arguments.
Sizes elementwise(Call& call, const Sizes& sizes);
/// Dense, in the order of the first argument.
Sizes preserved(Call& call, const Sizes& sizes);
/// Channels-last if the first argument is, and the result has its rank.
Sizes suggested(Call& call, const Sizes& sizes);
StrideRule suggested_by(int position);
/// By the memory format at `position`, which preserves by default.
StrideRule by_format(int position);
}  // namespace strides

class OpTable {
 public:
  /// Names without the `aten::`, such as "add.Tensor", or with another namespace.
  using Names = std::initializer_list<std::string_view>;

  void define(Names names, Decomposition decompose, StrideRule strides = strides::contiguous);
  /// Without a decomposition, the rule's arithmetic on strides is turned into one.
  void define_view(Names names, ViewRule rule, Decomposition decompose = nullptr);

  void define_library(Names names, Decomposition decompose = &Call::by_library);
  void define_sized(std::string_view name, TypeRule types);
  void define_random(Names names, Decomposition decompose, StrideRule strides = strides::contiguous);
  const OpDef* find(const std::string& op) const;
  const std::unordered_map<std::string, OpDef>& all() const { return ops_; }

 private:
  void add(Names names, const OpDef& definition);

  std::unordered_map<std::string, OpDef> ops_;
};

const OpTable& op_table();

/// The types of the results of `node` on `device`. Throws Unsupported if it has no lowering.
std::vector<TensorType> infer_types(const Node& node, const std::string& device, DType default_float,
                                    Assumptions& assume);

bool is_view(const Node& node);
/// Checks the result types of each op of the table against its rule. Throws CompileError.
void verify_types(const Graph& graph, Assumptions& assume);
/// Whether the op only moves elements and computes on single ones, and so fuses into what uses it.
bool is_cheap(const Node& node, DType default_float, Assumptions& assume);
/// Appends an op of the table that has one result.
Value* append_op(Builder& builder, std::string op, Attributes args);

/// The index into a tensor of `sizes` for each element of the view that `rule` takes of it.
struct ViewIndex {
  Sizes sizes;
  Sizes index;
};
std::vector<ViewIndex> view_indices(const Sizes& sizes, FunctionRef<std::vector<Layout>(Layout)> rule);

void define_arithmetic(OpTable& table);
void define_activations(OpTable& table);
void define_views(OpTable& table);
void define_creation(OpTable& table);
void define_random(OpTable& table);
void define_movement(OpTable& table);
void define_indexing(OpTable& table);
void define_data_dependent(OpTable& table);
void define_reductions(OpTable& table);
void define_normalization(OpTable& table);
void define_pooling(OpTable& table);
void define_resampling(OpTable& table);
void define_matmul(OpTable& table);
void define_convolution(OpTable& table);
void define_attention(OpTable& table);
void define_pointwise_gradients(OpTable& table);
void define_normalization_gradients(OpTable& table);
void define_movement_gradients(OpTable& table);

}  // namespace firesteel
