// The few ops that all others decompose to. Operands of an elementwise primitive have the result's
// sizes: broadcasting is an explicit Reindex. Index expressions use `i<k>` for the result's k-th
// index, and `t<k>` for the element of the k-th index tensor there.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace firesteel {

enum class Primitive : uint8_t {
  None,         // an op that PyTorch's dispatcher runs
  Empty,        // ()                                   unspecified contents
  Constant,     // (number)
  Iota,         // (index expression)                   int64
  Map,          // (scalar op, operands...)
  Check,        // (condition, exception, message)      the condition; the call raises if it is ever false
  Reindex,      // (source, index, index tensors)       source[index]
  Piecewise,    // ([source, index, conditions]...)     the first piece whose conditions are all >= 0
  Reduce,       // (combiner, source)                   over the dimensions past the result's rank
  Scan,         // (combiner, source)                   along the last dimension
  Scatter,      // (combiner, base, updates, index, index tensors)   the index runs over `updates`
  Restride,     // (source)                             in memory with exactly the result's strides
  Matmul,       // (a[B, M, K], b[B, K, N])             float32
  Convolution,  // (input, weight, stride, padding, dilation, groups)   float32, three spatial dimensions
  // (input[N, H, W, C], weight[K, R, S, C], stride, padding, dilation)   [N, P, Q, K], float32; CUDA alone
  PixelConvolution,
  // (query, key, value, bias or none, scale, causal)   [B, H, L, D], float32. On CUDA a second result may
  // take the log of each row's total, and an operand may have one entry for all of a batch, of the heads or
  // of a bias's rows.
  Attention,

  // (query, key, value, gradient, log totals, offsets, bias or none, scale, causal, of keys)   float32; CUDA
  // alone. The gradient of the queries, or [B, H, S, 128] with those of the keys and the values in its
  // halves.
  AttentionGradient,
};

struct PrimitiveInfo {
  std::string_view name;
  /// One letter for each argument: value, optional value, integer, number, real, bool, string,
  /// list of Integers, list of Values, Piece. A star repeats the letter before it.
  std::string_view signature;
};

inline constexpr std::array kPrimitives = {
    PrimitiveInfo{"", ""},
    PrimitiveInfo{"prim::empty", ""},
    PrimitiveInfo{"prim::constant", "n"},
    PrimitiveInfo{"prim::iota", "i"},
    PrimitiveInfo{"prim::map", "sv*"},
    PrimitiveInfo{"prim::check", "vss"},
    PrimitiveInfo{"prim::reindex", "vIV"},
    PrimitiveInfo{"prim::piecewise", "P*"},
    PrimitiveInfo{"prim::reduce", "sv"},
    PrimitiveInfo{"prim::scan", "sv"},
    PrimitiveInfo{"prim::scatter", "svvIV"},
    PrimitiveInfo{"prim::restride", "v"},
    PrimitiveInfo{"prim::matmul", "vv"},
    PrimitiveInfo{"prim::convolution", "vvIIIi"},
    PrimitiveInfo{"prim::pixel_convolution", "vvIII"},
    PrimitiveInfo{"prim::attention", "vvvorb"},
    PrimitiveInfo{"prim::attention_gradient", "vvvvvvorbb"},
};

/// Each element of its result can be computed alone, wherever it is used.
constexpr bool is_elementwise(Primitive primitive) {
  return primitive >= Primitive::Empty && primitive <= Primitive::Piecewise;
}

constexpr bool is_attention(Primitive primitive) {
  return primitive == Primitive::Attention || primitive == Primitive::AttentionGradient;
}

constexpr const PrimitiveInfo& info(Primitive primitive) {
  return kPrimitives[static_cast<size_t>(primitive)];
}

}  // namespace firesteel
