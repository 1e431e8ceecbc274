// Reductions, scans and losses.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/ops/indexing.h"
#include "ir/ops/pointwise.h"
#include "ir/ops/statistics.h"

namespace firesteel {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kAbsent = 99;  // a position that no schema has

/// The dimensions that an op folds, and whether it keeps them.
class Folding {
 public:
  /// No dimensions, or an empty list, mean all.
  Folding(Call& call, int dims_position, int keep_position) : keep_(call.flag(keep_position)) {
    const int rank = call.type(0).rank();
    if (call.has(dims_position)) dims = call.dims(dims_position, rank);
    require(rank <= 64, "PyTorch reduces at most 64 dimensions");
    if (dims.empty()) dims = all_dims(rank);
    std::ranges::sort(dims);
  }

  Tensor fold(Combiner combiner, Tensor x) const {
    const bool has_identity = combiner == Combiner::Sum || combiner == Combiner::Product;
    if (!has_identity)
      require(x.builder->assume().below(0, product(permuted(x.sizes(), dims))), "there is no element");
    return reduce(combiner, x, dims, true);
  }

  Tensor finish(Tensor x, DType dtype) const {
    Sizes sizes = x.sizes();
    for (size_t k = dims.size(); !keep_ && k-- > 0;) sizes.erase(sizes.begin() + dims[k]);
    return reshape(cast(x, dtype), sizes);
  }

  Dims dims;

 private:
  bool keep_;
};

DType accumulated_dtype(const Call& call, int dtype_position) {
  const DType own = call.type(0).dtype;
  return call.dtype_or(dtype_position, is_float(own) || is_opaque(own) ? own : DType::I64);
}

/// Defines the overload without dimensions, and the one with (dims, keepdim) before its dtype.
void define_accumulation(OpTable& table, std::string_view whole, std::string_view by_dims,
                         Tensor (*formula)(Tensor, const Dims&)) {
  for (const bool has_dims : {false, true}) {
    if ((has_dims ? by_dims : whole).empty()) continue;
    table.define({has_dims ? by_dims : whole}, [=](Call& call) {
      const Folding folding(call, has_dims ? 1 : kAbsent, has_dims ? 2 : kAbsent);
      const DType dtype = accumulated_dtype(call, has_dims ? 3 : 1);
      return folding.finish(formula(widen(call.operand(0, dtype)), folding.dims), dtype);
    });
  }
}

void define_extremes(OpTable& table, OpTable::Names names, const std::vector<Combiner>& combiners) {
  table.define(names, [=](Call& call) {
    const Folding folding(call, 1, 2);
    const DType dtype = call.type(0).dtype;
    require(dtype != DType::Bool || !finds_position(combiners[0]), "it is not defined for bool");
    Tensors results;
    for (const Combiner combiner : combiners) {
      const Tensor folded = folding.fold(combiner, widen(call.tensor(0)));
      results.push_back(folding.finish(folded, finds_position(combiner) ? DType::I64 : dtype));
    }
    return results;
  });
}

Tensor quantify(Call& call, Combiner combiner) {
  Folding folding(call, 1, 2);
  if (call.has(1) && call.arg(1) == Attribute(Attributes())) folding.dims.clear();
  const Tensor folded = reduce(combiner, call.operand(0, DType::Bool), folding.dims, true);
  return folding.finish(folded, call.type(0).dtype == DType::U8 ? DType::U8 : DType::Bool);
}

Results spread(Call& call, bool root, bool with_mean) {
  const Folding folding(call, 1, 3);
  const Tensor x = call.floats(0);
  const Moments parts = moments(x, folding.dims);
  const Tensor variance =
      parts.squared_error / maximum(count_of(x, folding.dims) - (call.has(2) ? call.real(2) : 1), 0);
  Tensors results{folding.finish(root ? sqrt(variance) : variance, call.type(0).dtype)};
  if (with_mean) results.push_back(folding.finish(parts.mean, call.type(0).dtype));
  return results;
}

Tensor vector_norm(Call& call) {
  const Folding folding(call, 2, 3);
  const DType dtype = call.dtype_or(4, call.type(0).dtype);
  const Tensor x = abs(cast(call.floats(0), compute_type(dtype)));
  const double order = call.has(1) ? call.real(1) : 2;
  require(order >= 0 || call.assume().below(0, x.numel()), "there is no element");
  if (std::isinf(order))
    return folding.finish(folding.fold(order > 0 ? Combiner::Max : Combiner::Min, x), dtype);
  if (order == 0) return folding.finish(sum(cast(ne(x, 0), x.dtype()), folding.dims), dtype);
  return folding.finish(power(sum(power(x, order), folding.dims), 1 / order), dtype);
}

Tensor logsumexp(Call& call) {
  const Folding folding(call, 1, 2);
  const Tensor x = call.floats(0);
  const Tensor highest = folding.fold(Combiner::Max, x);
  const Tensor shift = where(eq(abs(highest), kInfinity), 0, highest);
  return folding.finish(log(sum(exp(x - shift), folding.dims)) + shift, call.type(0).dtype);
}

Tensor cumulative(Call& call, Combiner combiner) {
  const DType dtype = accumulated_dtype(call, 2);
  // Eager runs wide on the CPU. So does a long sum of ours, without being told.
  const DType running =
      dtype == DType::F32 && call.on_cpu() && combiner != Combiner::Sum ? DType::F64 : compute_type(dtype);
  require(dtype != DType::Bool, "it is not defined for bool");
  const Tensor x = call.operand(0, dtype);
  const int dim = call.dim(1, x.rank());
  // A warp scans each row, so a few long rows would leave the GPU idle.
  constexpr int64_t kLongRow = 2048;
  if (call.generates_cuda() && x.rank() > 0 &&
      x.size(dim).hint() > std::max(kLongRow, x.numel().hint() / kLongRow))
    return call.call_library(call.node().op, call.args_in_eager_layout(),
                             {call.type_for(dtype, x.sizes())})[0];
  return cast(scan(combiner, cast(x, running), dim), dtype);
}

enum class LossReduction : uint8_t { None, Mean, Sum };

Tensor total(Tensor x) { return reduce(Combiner::Sum, x, all_dims(x.rank()), false); }

void define_loss(OpTable& table, std::string_view name, Tensor (*formula)(Call&, Tensor difference)) {
  table.define(
      {name},
      [formula](Call& call) {
        const Tensor loss =
            formula(call, call.floats(0) - cast(call.floats(1), compute_type(call.type(0).dtype)));
        const DType dtype = call.type(0).dtype;
        require(dtype == call.type(1).dtype, "the dtypes differ");
        const auto reduction = static_cast<LossReduction>(call.fixed(2));
        if (reduction == LossReduction::None) return cast(loss, dtype);
        return cast(reduction == LossReduction::Sum ? total(loss)
                                                    : total(loss) / count_of(loss, all_dims(loss.rank())),
                    dtype);
      },
      [](Call& call, const Sizes& sizes) {
        return sizes.empty() ? Sizes() : strides::elementwise(call, sizes);
      });
}

Results negative_log_likelihood(Call& call) {
  const Tensor scores = call.floats(0);
  const DType dtype = call.type(0).dtype;
  require(call.type(1).dtype == DType::I64 && call.type(1).rank() == scores.rank() - 1,
          "the targets do not fit");
  const int classes = scores.rank() == 1 ? 0 : 1;
  Sizes sizes = scores.sizes();
  sizes[classes] = 1;
  const Tensor labels = reshape(call.tensor(1), sizes);
  const Tensor counted = ne(labels, call.iota(call.integer(4)));
  const Tensor index = checked_index(where(counted, labels, 0), scores.size(classes), {false, "IndexError"});
  Tensor weight = call.constant(1.0, scores.dtype());
  if (call.has(2)) weight = reindex(call.floats(2), sizes, {Expr::data(0, scores.size(classes))}, {index});
  const Tensor loss = where(counted, -gather_along(scores, classes, index) * weight, 0);
  const Tensor total_weight = total(where(counted, weight, 0));
  const auto reduction = static_cast<LossReduction>(call.fixed(3));
  if (reduction == LossReduction::None && scores.rank() > 1) {
    return {cast(reshape(loss, call.type(1).sizes), dtype), call.constant(0.0, dtype)};
  }
  return {cast(reduction == LossReduction::Mean ? total(loss) / total_weight : total(loss), dtype),
          cast(total_weight, dtype)};
}

}  // namespace

void define_reductions(OpTable& table) {
  using enum Combiner;
  define_accumulation(table, "sum", "sum.dim_IntList", sum);
  define_accumulation(table, "", "nansum",
                      [](Tensor x, const Dims& dims) { return sum(where(is_nan(x), 0, x), dims); });
  define_accumulation(table, "prod", "prod.dim_int",
                      [](Tensor x, const Dims& dims) { return reduce(Product, x, dims, true); });
  define_accumulation(table, "mean", "mean.dim", [](Tensor x, const Dims& dims) {
    require(is_float(x.dtype()), "it is defined for floats");
    return mean(x, dims);
  });
  define_extremes(table, {"amax", "max"}, {Max});
  define_extremes(table, {"amin", "min"}, {Min});
  define_extremes(table, {"aminmax"}, {Min, Max});
  define_extremes(table, {"argmax"}, {ArgMax});
  define_extremes(table, {"argmin"}, {ArgMin});
  define_extremes(table, {"max.dim"}, {Max, ArgMax});
  define_extremes(table, {"min.dim"}, {Min, ArgMin});
  table.define({"any", "any.dim", "any.dims"}, [](Call& call) { return quantify(call, Max); });
  table.define({"all", "all.dim", "all.dims"}, [](Call& call) { return quantify(call, Min); });
  table.define({"count_nonzero", "count_nonzero.dim_IntList"}, [](Call& call) {
    const Folding folding(call, 1, kAbsent);
    return folding.finish(sum(cast(call.operand(0, DType::Bool), DType::I64), folding.dims), DType::I64);
  });
  table.define({"var.correction"}, [](Call& call) { return spread(call, false, false); });
  table.define({"std.correction"}, [](Call& call) { return spread(call, true, false); });
  table.define({"var_mean.correction"}, [](Call& call) { return spread(call, false, true); });
  table.define({"std_mean.correction"}, [](Call& call) { return spread(call, true, true); });
  table.define({"linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.Scalar"},
               vector_norm);
  table.define_library({"sort", "sort.stable", "topk"});
  table.define({"logsumexp"}, logsumexp);
  table.define({"cumsum"}, [](Call& call) { return cumulative(call, Sum); });
  table.define({"cumprod"}, [](Call& call) { return cumulative(call, Product); });

  table.define({"nll_loss_forward", "nll_loss2d_forward"}, negative_log_likelihood);
  define_loss(table, "mse_loss", [](Call&, Tensor difference) { return difference * difference; });
  define_loss(table, "smooth_l1_loss", [](Call& call, Tensor difference) {
    const double beta = call.real(3);
    return where(abs(difference) < beta, 0.5 * difference * difference / beta, abs(difference) - 0.5 * beta);
  });
  define_loss(table, "huber_loss", [](Call& call, Tensor difference) {
    const double delta = call.real(3);
    require(delta > 0, "delta is not positive");
    return where(abs(difference) < delta, 0.5 * difference * difference,
                 delta * (abs(difference) - 0.5 * delta));
  });
}

}  // namespace firesteel
