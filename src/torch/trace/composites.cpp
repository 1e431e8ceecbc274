#include "torch/trace/composites.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "torch/conversions.h"
#include "torch/trace/trace_tensor.h"

namespace firesteel {
namespace {

using Args = c10::ArrayRef<c10::IValue>;
using Result = std::optional<at::Tensor>;
using Integers = std::vector<c10::SymInt>;

bool is_symbolic(const at::Tensor& x) { return x.unsafeGetTensorImpl()->has_symbolic_sizes_strides(); }

c10::SymInt product_of(c10::SymIntArrayRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), c10::SymInt(1), std::multiplies());
}

Result matmul(Args args) {
  const at::Tensor& a = args[0].toTensor();
  const at::Tensor& b = args[1].toTensor();
  if (!(is_symbolic(a) || is_symbolic(b)) || std::max(a.dim(), b.dim()) <= 2 ||
      std::min(a.dim(), b.dim()) == 0)
    return std::nullopt;
  if (b.dim() <= 2) {
    Integers sizes = a.sym_sizes().slice(0, a.dim() - 1).vec();
    const at::Tensor rows = a.reshape_symint({product_of(sizes), a.sym_size(-1)});
    if (b.dim() == 2) sizes.push_back(b.sym_size(1));
    return at::_unsafe_view_symint(b.dim() == 2 ? rows.mm(b) : rows.mv(b), sizes);
  }
  if (a.dim() == 1) return a.unsqueeze(0).matmul(b).squeeze(-2);
  Integers sizes =
      at::infer_size_symint(a.sym_sizes().slice(0, a.dim() - 2), b.sym_sizes().slice(0, b.dim() - 2));
  const auto batched = [&](const at::Tensor& x) {
    Integers whole = sizes;
    whole.insert(whole.end(), {x.sym_size(-2), x.sym_size(-1)});
    return x.expand_symint(whole).reshape_symint({product_of(sizes), x.sym_size(-2), x.sym_size(-1)});
  };
  const at::Tensor products = batched(a).bmm(batched(b));
  sizes.insert(sizes.end(), {a.sym_size(-2), b.sym_size(-1)});
  return at::_unsafe_view_symint(products, sizes);
}

Result narrow(Args args) {
  const at::Tensor& x = args[0].toTensor();
  const TraceTensor* traced = TraceTensor::of(x);
  if (traced == nullptr || x.dim() == 0) return std::nullopt;
  Assumptions& assume = *traced->assumptions();
  const Expr size = to_expr(x.sym_size(args[1].toInt()));
  const Expr length = to_expr(args[3].toSymInt());
  if (!size.is_late() && !length.is_late() && !to_expr(args[2].toSymInt()).is_late()) return std::nullopt;
  const Expr start = wrapped_index(to_expr(args[2].toSymInt()), size, size + 1, assume);
  require(!assume.below(size, start + assume.as_size(length)), "start and length reach past the end");
  return x.slice_symint(args[1].toInt(), to_symint(start, traced->assumptions()),
                        to_symint(start + length, traced->assumptions()));
}

/// `size * factor` rounded down, where eager's float arithmetic is exact.
std::optional<c10::SymInt> scaled(const c10::SymInt& size, double factor) {
  constexpr int64_t kDenominator = 1024;
  const double numerator = factor * kDenominator;
  if (numerator != std::floor(numerator) || numerator <= 0 || numerator > 0x1p24) return std::nullopt;
  const int64_t common = std::gcd(static_cast<int64_t>(numerator), kDenominator);
  return size * (static_cast<int64_t>(numerator) / common) / (kDenominator / common);
}

/// The `vec` overloads take (input, sizes or none, [align_corners], factors or none).
Result resample(const std::string& op, Args args) {
  const at::Tensor& x = args[0].toTensor();
  if (args[1].isNone() == args.back().isNone()) return std::nullopt;
  Integers sizes = args[1].isNone() ? Integers() : args[1].toSymIntVector();
  std::vector<c10::IValue> factors(sizes.size());
  for (const double factor : sizes.empty() ? args.back().toDoubleVector() : std::vector<double>()) {
    const std::optional<c10::SymInt> size =
        std::ssize(sizes) + 2 < x.dim() ? scaled(x.sym_size(std::ssize(sizes) + 2), factor) : std::nullopt;
    if (!size) return std::nullopt;
    sizes.push_back(*size);
    factors.emplace_back(factor);
  }
  if (std::ssize(sizes) + 2 != x.dim()) return std::nullopt;
  torch::jit::Stack stack(args.begin(), args.end() - 1);
  stack[1] = c10::SymIntArrayRef(sizes);
  stack.insert(stack.end(), factors.begin(), factors.end());
  find_op(op).callBoxed(stack);
  return stack[0].toTensor();
}

Result max_pool1d(Args args) {
  if (args[0].toTensor().dim() < 2) return std::nullopt;
  const auto lifted = [&](size_t position, int64_t neutral) {
    std::vector<int64_t> values = args[position].toIntVector();
    if (!values.empty()) values.insert(values.begin(), neutral);
    return values;
  };
  const at::Tensor& x = args[0].toTensor();
  const at::Tensor result = at::max_pool2d(x.unsqueeze(-2), lifted(1, 1), lifted(2, 1), lifted(3, 0),
                                           lifted(4, 1), args[5].toBool())
                                .squeeze(-2);
  // Without a gradient, the CPU has a kernel of its own.
  return x.is_cpu() && !result.requires_grad() ? result.contiguous() : result;
}

/// By way of a scatter, which checks the labels.
Result one_hot(Args args) {
  const at::Tensor& labels = args[0].toTensor();
  if (labels.scalar_type() != at::kLong) return std::nullopt;
  Integers sizes = labels.sym_sizes().vec();
  sizes.push_back(args[1].toSymInt().maybe_as_int() == -1 ? labels.max().item().toSymInt() + 1
                                                          : args[1].toSymInt());
  return labels.new_zeros_symint(sizes).scatter(-1, labels.unsqueeze(-1), 1);
}

/// CUDA's fused kernels refuse a mask that is broadcast along the keys, and the unfused form is slow.
Result attention(Args args) {
  const std::optional<at::Tensor> mask = args[3].toOptional<at::Tensor>();
  if (!mask || !mask->is_cuda() || mask->dim() == 0 || mask->sym_stride(-1) == 1 || mask->sym_size(-1) == 1)
    return std::nullopt;
  return at::scaled_dot_product_attention(args[0].toTensor(), args[1].toTensor(), args[2].toTensor(),
                                          mask->contiguous(), args[4].toDouble(), args[5].toBool(),
                                          args[6].toOptional<double>(), args[7].toBool())
      .contiguous();
}

}  // namespace

const std::unordered_map<std::string, Composite>& composites() {
#define FIRESTEEL_RESAMPLING(name)                                                \
  {                                                                               \
    "aten::" name ".vec", [](Args args) { return resample("aten::" name, args); } \
  }
  static const std::unordered_map<std::string, Composite> kComposites = {
      {"aten::matmul", matmul},
      {"aten::narrow", narrow},
      {"aten::max_pool1d", max_pool1d},
      {"aten::one_hot", one_hot},
      {"aten::scaled_dot_product_attention", attention},
      FIRESTEEL_RESAMPLING("upsample_nearest1d"),
      FIRESTEEL_RESAMPLING("upsample_nearest2d"),
      FIRESTEEL_RESAMPLING("upsample_nearest3d"),
      FIRESTEEL_RESAMPLING("_upsample_nearest_exact1d"),
      FIRESTEEL_RESAMPLING("_upsample_nearest_exact2d"),
      FIRESTEEL_RESAMPLING("_upsample_nearest_exact3d"),
      FIRESTEEL_RESAMPLING("upsample_linear1d"),
      FIRESTEEL_RESAMPLING("upsample_bilinear2d"),
      FIRESTEEL_RESAMPLING("upsample_trilinear3d"),
      FIRESTEEL_RESAMPLING("upsample_bicubic2d"),
  };
#undef FIRESTEEL_RESAMPLING
  return kComposites;
}

}  // namespace firesteel
