#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>

namespace firesteel {

enum class DTypeKind : uint8_t { Bool, Integer, Float, Opaque };

// X(name, PyTorch's name, text form, bytes, kind). Opaque types are only passed to the dispatcher.
#define FIRESTEEL_DTYPES(X)                          \
  X(Bool, Bool, "bool", 1, Bool)                     \
  X(U8, Byte, "u8", 1, Integer)                      \
  X(I8, Char, "i8", 1, Integer)                      \
  X(I16, Short, "i16", 2, Integer)                   \
  X(I32, Int, "i32", 4, Integer)                     \
  X(I64, Long, "i64", 8, Integer)                    \
  X(F16, Half, "f16", 2, Float)                      \
  X(BF16, BFloat16, "bf16", 2, Float)                \
  X(F32, Float, "f32", 4, Float)                     \
  X(F64, Double, "f64", 8, Float)                    \
  X(U16, UInt16, "u16", 2, Opaque)                   \
  X(U32, UInt32, "u32", 4, Opaque)                   \
  X(U64, UInt64, "u64", 8, Opaque)                   \
  X(F8E4M3, Float8_e4m3fn, "f8e4m3", 1, Opaque)      \
  X(F8E5M2, Float8_e5m2, "f8e5m2", 1, Opaque)        \
  X(Complex64, ComplexFloat, "complex64", 8, Opaque) \
  X(Complex128, ComplexDouble, "complex128", 16, Opaque)

enum class DType : uint8_t {
#define X(name, torch_name, text, bytes, kind) name,
  FIRESTEEL_DTYPES(X)
#undef X
};

struct DTypeInfo {
  std::string_view name;
  int bytes;
  DTypeKind kind;
};

inline constexpr std::array kDTypes = {
#define X(name, torch_name, text, bytes, kind) DTypeInfo{text, bytes, DTypeKind::kind},
    FIRESTEEL_DTYPES(X)
#undef X
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr int byte_size(DType dtype) { return info(dtype).bytes; }
constexpr bool is_float(DType dtype) { return info(dtype).kind == DTypeKind::Float; }
constexpr bool is_integer(DType dtype) { return info(dtype).kind == DTypeKind::Integer; }
constexpr bool is_opaque(DType dtype) { return info(dtype).kind == DTypeKind::Opaque; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_unsigned(DType dtype) { return dtype == DType::Bool || dtype == DType::U8; }
/// Half-precision values are stored narrow and computed wide.
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

constexpr int64_t highest_integer(DType dtype) {
  if (is_unsigned(dtype)) return dtype == DType::Bool ? 1 : UINT8_MAX;
  return INT64_MAX >> (64 - 8 * byte_size(dtype));
}
constexpr int64_t lowest_integer(DType dtype) { return is_unsigned(dtype) ? 0 : -highest_integer(dtype) - 1; }

/// The entry of an enum's table that has this name.
template <class Enum, class Table>
constexpr std::optional<Enum> find_named(const Table& table, std::string_view name) {
  for (size_t k = 0; k < table.size(); ++k) {
    if (table[k].name == name) return static_cast<Enum>(k);
  }
  return std::nullopt;
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << info(dtype).name; }

}  // namespace firesteel
