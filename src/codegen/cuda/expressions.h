// Types, numbers, scalar ops and indices, as CUDA C++.
#pragma once

#include <functional>

#include "schedule/loop_ir.h"

namespace firesteel::cuda {

/// Half-precision and opaque values are held as their bits.
std::string type_name(DType dtype);
std::string literal(const Number& number, DType dtype);
std::string apply(ScalarOp op, DType from, DType to, const std::vector<std::string>& operands);

/// Prints an expression in the type `Index`. Loop symbols have the names of `symbol_name`, sizes
/// are `s<k>`, and the values of instructions `t<k>`.
std::string index_text(const Expr& expr);
std::string_view symbol_name(int id);
/// Whether every step of computing it stays within 32 bits.
bool fits_32_bits(const Expr& expr);

}  // namespace firesteel::cuda
