// The frame that pointwise ops share: promote the operands, compute wide, round the result.
#pragma once

#include "ir/ops/op_table.h"

namespace firesteel {

/// The promoted dtypes that an op accepts.
enum class Domain : uint8_t {
  Any,
  Numbers,   // not bool
  Floats,    // others are an error in eager
  ToFloat,   // others become the default float
  Integers,  // and bool
};

/// Takes the promoted operands in the order of their positions. One that is absent has no value.
using Formula = std::function<Tensor(Call&, const Tensors&)>;

void define_pointwise(OpTable& table, OpTable::Names names, std::vector<int> positions, Domain domain,
                      Formula formula);

/// For a formula of tensors alone, which are the first arguments.
template <class Function>
void define_pointwise(OpTable& table, OpTable::Names names, Domain domain, Function function) {
  if constexpr (std::is_invocable_v<Function, Tensor>) {
    define_pointwise(table, names, {0}, domain, [=](Call&, const Tensors& x) { return function(x[0]); });
  } else if constexpr (std::is_invocable_v<Function, Tensor, Tensor>) {
    define_pointwise(table, names, {0, 1}, domain,
                     [=](Call&, const Tensors& x) { return function(x[0], x[1]); });
  } else {
    define_pointwise(table, names, {0}, domain,
                     [=](Call& call, const Tensors& x) { return function(call, x[0]); });
  }
}

/// `x` times the number at `position`, which is usually one.
Tensor scaled(Call& call, Tensor x, int position);
Tensor power(Tensor base, double exponent);
Tensor gelu(const Call& call, Tensor x, bool by_tanh);
/// What the tanh form of GELU multiplies `x` by.
Tensor gelu_gate(const Call& call, Tensor x);
/// On CUDA eager multiplies by a float32 constant, whatever the dtype.
Tensor sixth(Tensor x);

}  // namespace firesteel
