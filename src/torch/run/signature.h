// What a traced program assumes of its arguments, checked on every call.
#pragma once

#include <ATen/core/TensorBody.h>

#include <variant>

#include "ir/graph.h"
#include "ir/specialize.h"

namespace firesteel {

/// An argument of Dynamo's graph. Any other Python object is known by its address.
using Argument = std::variant<at::Tensor, int64_t, double, const void*>;
using Arguments = std::span<const Argument>;

/// A size or an integer that Dynamo made dynamic. Equal names stand for equal values.
struct DynamicSize {
  std::string name;
  int64_t least;
  bool is_unbacked;  // the user wants one program for every value, zero and one included
};
/// For one argument: an entry for each size of a tensor and then for each stride, or one for an integer.
using Dynamism = std::vector<std::optional<DynamicSize>>;

/// Arguments whose memory overlaps, where one of them is written to. They are traced as views of one input.
struct Overlap {
  std::vector<int> members;
  std::vector<int64_t> offsets;  // in bytes from the first, which starts lowest
  int64_t bytes = 0;

  bool operator==(const Overlap&) const = default;
};

std::vector<Overlap> find_overlaps(Arguments args, std::span<const int> mutated);

class Signature {
 public:
  /// Without `dynamism`, every size is fixed.
  Signature(Arguments args, std::span<const Dynamism> dynamism);

  void add(const Argument& arg, const Dynamism& dynamism);

  const Sizes& symbols() const { return symbols_; }
  const Layout& layout(int position) const { return parameters_[position].layout; }
  /// An integer argument's value is kept as the offset of its layout.
  const Expr& integer(int position) const { return layout(position).offset; }
  /// The symbols that are sizes or integers, and not strides alone, in the order of the arguments.
  Sizes dynamic_sizes() const;
  /// Gives those the `values`. If they are fewer, sizes that were equal in the traced call count as one.
  /// Throws Unsupported unless a call with those values could match.
  FixedSizes fixed_to(std::span<const int64_t> values) const;

  void fix_storage_offset(int position) { parameters_[position].offset_matters = true; }
  /// For a tensor of one element, on the CPU.
  void fix_contents(int position, const at::Tensor& tensor);
  std::vector<Expr> guards;
  std::vector<int> mutated;
  std::vector<Overlap> overlaps;

  /// If the arguments fit, `sizes` holds the value of each symbol.
  bool matches(Arguments args, std::span<int64_t> sizes) const;

 private:
  struct Parameter {
    size_t kind;  // which alternative of Argument
    Layout layout;
    uint64_t bits = 0;  // of a float or an address
    caffe2::TypeMeta dtype;
    c10::Device device = c10::kCPU;
    c10::DispatchKeySet keys;
    bool requires_grad = false;
    bool is_aligned = true;
    bool offset_matters = false;
    std::string contents;
  };

  Expr symbol_for(const std::optional<DynamicSize>& dynamic, int64_t value, int64_t least);
  Layout symbolic_layout(const at::Tensor& tensor, const Dynamism& dynamism);

  std::vector<Parameter> parameters_;
  Sizes symbols_;
  std::vector<std::string> symbol_names_;
  std::vector<int64_t> values_;  // of the symbols, in the traced call
};

/// Whether it is a dense tensor with no subclass, wrapper or lazy negation.
bool is_plain(const at::Tensor& tensor);

}  // namespace firesteel
