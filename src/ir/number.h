#pragma once

#include <cstdint>
#include <ostream>
#include <variant>

#include "ir/scalar_op.h"

namespace firesteel {

/// One element: a double for float types, else an integer.
using Number = std::variant<int64_t, double>;

double highest_real(DType dtype);
double as_double(const Number& number);
/// Rounds or wraps as a cast to `dtype` does.
Number convert(const Number& number, DType dtype);
/// Whether PyTorch accepts the number as a value of `dtype` rather than report an overflow.
bool fits(const Number& number, DType dtype);
Number identity_of(Combiner combiner, DType dtype);

/// Writes the shortest text that reads back exactly, and that cannot be taken for an integer.
void write_real(std::ostream& out, double value);

}  // namespace firesteel
