#include "ir/number.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>

namespace firesteel {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double round_real(double value, DType dtype) {
  if (dtype == DType::F64) return value;
  // PyTorch reaches the half types through float.
  value = static_cast<float>(value);
  if (dtype == DType::F32 || !std::isfinite(value) || value == 0) return value;
  const int fraction_bits = dtype == DType::F16 ? 10 : 7;
  const int least_exponent = dtype == DType::F16 ? -14 : -126;
  const int last_place = std::max(std::ilogb(value), least_exponent) - fraction_bits;
  value = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(value) > highest_real(dtype) ? std::copysign(kInfinity, value) : value;
}

}  // namespace

double highest_real(DType dtype) {
  switch (dtype) {
    case DType::F16: return 0x1.FFCp15;
    case DType::BF16: return 0x1.FEp127;
    case DType::F32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

double as_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

Number convert(const Number& number, DType dtype) {
  if (dtype == DType::Bool) return int64_t{as_double(number) != 0};
  const auto* integer = std::get_if<int64_t>(&number);
  if (is_float(dtype)) {
    const bool via_float = integer != nullptr && dtype != DType::F64;
    return round_real(via_float ? static_cast<float>(*integer) : as_double(number), dtype);
  }
  const int64_t value = integer ? *integer : static_cast<int64_t>(as_double(number));
  if (dtype == DType::U8) return value & UINT8_MAX;
  const int spare_bits = 64 - 8 * byte_size(dtype);
  return (value << spare_bits) >> spare_bits;
}

bool fits(const Number& number, DType dtype) {
  const double real = as_double(number);
  if (dtype == DType::Bool) return true;
  if (is_float(dtype)) return !std::isfinite(real) || std::abs(real) <= highest_real(dtype);
  if (const auto* integer = std::get_if<int64_t>(&number)) {
    return *integer >= lowest_integer(dtype) && *integer <= highest_integer(dtype);
  }
  return real >= static_cast<double>(lowest_integer(dtype)) && real < 0x1p63 &&
         real <= static_cast<double>(highest_integer(dtype));
}

Number identity_of(Combiner combiner, DType dtype) {
  switch (info(combiner).op) {
    case ScalarOp::Mul: return convert(1.0, dtype);
    case ScalarOp::Max: return is_float(dtype) ? Number(-kInfinity) : Number(lowest_integer(dtype));
    case ScalarOp::Min: return is_float(dtype) ? Number(kInfinity) : Number(highest_integer(dtype));
    default: return convert(0.0, dtype);
  }
}

void write_real(std::ostream& out, double value) {
  std::array<char, 32> buffer{};
  const std::string_view text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  out << text << (text.find_first_of(".en") == std::string_view::npos ? ".0" : "");
}

}  // namespace firesteel
