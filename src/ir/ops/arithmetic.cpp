// Pointwise arithmetic, comparisons, logic and the elementary functions.
#include <cmath>
#include <limits>
#include <numbers>

#include "ir/ops/pointwise.h"

namespace firesteel {
namespace {

using enum ScalarOp;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor checked_divisor(Tensor divisor) {
  // On CUDA eager gives some value and no error, which `where(b != 0, a // b, 0)` relies on.
  if (is_float(divisor.dtype()) || !divisor.builder->on_cpu()) return divisor;
  return where(check(ne(divisor, 0), "RuntimeError", "ZeroDivisionError"), divisor, 1);
}

/// Whether a truncating division left `rest` on the wrong side of zero for a flooring one.
Tensor signs_differ(Tensor rest, Tensor divisor) { return ne(rest, 0) & ne(rest < 0, divisor < 0); }

Tensor floor_divide(Tensor a, Tensor divisor) {
  const Tensor b = checked_divisor(divisor);
  const Tensor rest = map(Rem, {a, b});
  const Tensor borrow = cast(signs_differ(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - borrow;
  // floor(a / b) would be wrong where the quotient rounds up to a whole number.
  const Tensor exact = (a - rest) / b - borrow;
  const Tensor whole = floor(exact) + cast(exact - floor(exact) > 0.5, a.dtype());
  return where(eq(b, 0), a / b, where(eq(exact, 0), map(CopySign, {0, a / b}), whole));
}

Tensor remainder(Tensor a, Tensor divisor) {
  const Tensor b = checked_divisor(divisor);
  const Tensor rest = map(Rem, {a, b});
  return where(signs_differ(rest, b), rest + b, rest);
}

Tensor divide_by_mode(Call& call, const Tensors& x) {
  require(!is_half(result_type(call, std::array{0, 1})), "eager rounds each step of it to half precision");
  if (call.text(2) == "trunc")
    return is_float(x[0].dtype()) ? map(Trunc, {x[0] / x[1]}) : x[0] / checked_divisor(x[1]);
  return floor_divide(x[0], x[1]);
}

Tensor lerp(Call& /*call*/, const Tensors& x) {
  const Tensor near_start = abs(x[2]) < 0.5;
  return fma(where(near_start, x[2], x[2] - 1), x[1] - x[0], where(near_start, x[0], x[1]));
}

Tensor replace_non_finite(Call& call, Tensor x) {
  if (!is_float(x.dtype())) return x;
  const double highest = highest_real(call.type(0).dtype);
  const auto given_or = [&](int position, double otherwise) {
    return call.has(position) ? call.real(position) : otherwise;
  };
  const Tensor bounded =
      where(eq(x, kInfinity), given_or(2, highest), where(eq(x, -kInfinity), given_or(3, -highest), x));
  return where(is_nan(x), given_or(1, 0), bounded);
}

Decomposition pointwise(std::vector<int> positions, Domain domain, Formula formula) {
  return [positions = std::move(positions), domain, formula = std::move(formula)](Call& call) {
    DType dtype = result_type(call, positions);
    if (domain == Domain::ToFloat && !is_float(dtype)) dtype = call.default_float();
    const bool accepted = domain == Domain::Any || (domain == Domain::Numbers && dtype != DType::Bool) ||
                          (domain != Domain::Numbers && is_float(dtype) != (domain == Domain::Integers));
    require(accepted, "it is not defined for ", dtype);
    Tensors operands;
    for (const int position : positions) {
      // A lone number keeps its precision beside half-precision tensors.
      const bool lone = !call.is_tensor(position) || call.type(position).rank() == 0;
      operands.push_back(
          call.has(position) ? widen(call.operand(position, lone ? compute_type(dtype) : dtype)) : Tensor());
    }
    return cast(formula(call, operands), dtype);
  };
}

void define_basic(OpTable& table) {
  define_pointwise(table, {"add.Tensor", "add.Scalar"}, {0, 1}, Domain::Any,
                   [](Call& call, const Tensors& x) { return x[0] + scaled(call, x[1], 2); });
  const auto define_difference = [&](OpTable::Names names, std::vector<int> positions) {
    define_pointwise(table, names, std::move(positions), Domain::Numbers, [](Call& call, const Tensors& x) {
      for (const int side : {0, 1})
        require(result_type(call, std::array{side}) != DType::Bool, "bool is not subtracted");
      return x[0] - scaled(call, x[1], 2);
    });
  };
  define_difference({"sub.Tensor", "sub.Scalar"}, {0, 1});
  define_difference({"rsub.Tensor", "rsub.Scalar"}, {1, 0});
  define_pointwise(table, {"mul.Tensor", "mul.Scalar"}, Domain::Any,
                   [](Tensor a, Tensor b) { return a * b; });
  define_pointwise(table, {"neg"}, Domain::Numbers, [](Tensor x) { return -x; });
  define_pointwise(table, {"abs"}, Domain::Numbers, [](Tensor x) { return abs(x); });
  define_pointwise(table, {"sign", "sgn"}, Domain::Numbers,
                   [](Tensor x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); });
  define_pointwise(table, {"addcmul"}, {0, 1, 2}, Domain::Numbers,
                   [](Call& call, const Tensors& x) { return x[0] + scaled(call, x[1], 3) * x[2]; });
  // Dynamo writes `add_` with a tensor as `alpha` this way.
  define_pointwise(table, {"prims::fma"}, {0, 1, 2}, Domain::Floats,
                   [](Call&, const Tensors& x) { return fma(x[0], x[1], x[2]); });
  define_pointwise(table, {"addcdiv"}, {0, 1, 2}, Domain::Floats,
                   [](Call& call, const Tensors& x) { return x[0] + scaled(call, x[1], 3) / x[2]; });
  define_pointwise(table, {"lerp.Scalar", "lerp.Tensor"}, {0, 1, 2}, Domain::Floats, lerp);
  define_pointwise(table, {"nan_to_num"}, Domain::Any, replace_non_finite);
}

void define_division(OpTable& table) {
  const Formula quotient = [](Call&, const Tensors& x) { return x[0] / x[1]; };
  define_pointwise(table, {"div.Tensor", "div.Scalar"}, {0, 1}, Domain::ToFloat, quotient);
  table.define(
      {"div.Tensor_mode", "div.Scalar_mode"},
      [exact = pointwise({0, 1}, Domain::ToFloat, quotient),
       rounded = pointwise({0, 1}, Domain::Numbers, divide_by_mode)](Call& call) {
        return call.has(2) ? rounded(call) : exact(call);
      },
      strides::elementwise);
  define_pointwise(table, {"floor_divide", "floor_divide.Scalar"}, {0, 1}, Domain::Numbers, divide_by_mode);
  define_pointwise(table, {"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"},
                   Domain::Numbers, remainder);
  define_pointwise(table, {"fmod.Tensor", "fmod.Scalar"}, Domain::Numbers,
                   [](Tensor a, Tensor b) { return map(Rem, {a, checked_divisor(b)}); });
  define_pointwise(table, {"reciprocal"}, Domain::ToFloat, [](Tensor x) { return 1 / x; });
}

void define_extremes(OpTable& table) {
  define_pointwise(table, {"maximum", "clamp_min", "clamp_min.Tensor"}, Domain::Any,
                   [](Tensor a, Tensor b) { return maximum(a, b); });
  define_pointwise(table, {"minimum", "clamp_max", "clamp_max.Tensor"}, Domain::Any,
                   [](Tensor a, Tensor b) { return minimum(a, b); });
  define_pointwise(table, {"fmax"}, Domain::Any,
                   [](Tensor a, Tensor b) { return where(is_nan(a) | (a < b), b, a); });
  define_pointwise(table, {"fmin"}, Domain::Any,
                   [](Tensor a, Tensor b) { return where(is_nan(a) | (b < a), b, a); });
  define_pointwise(table, {"clamp", "clamp.Tensor"}, {0, 1, 2}, Domain::Numbers,
                   [](Call& call, const Tensors& x) {
                     require(call.has(1) || call.has(2), "it has no bound");
                     const Tensor raised = call.has(1) ? maximum(x[0], x[1]) : x[0];
                     return call.has(2) ? minimum(raised, x[2]) : raised;
                   });
}

void define_functions(OpTable& table) {
  for (const ScalarOp op : {Sqrt, Exp,  Exp2, Expm1, Log,  Log2,  Log10, Log1p, Sin, Cos,  Tan,   Asin,
                            Acos, Atan, Sinh, Cosh,  Tanh, Asinh, Acosh, Atanh, Erf, Erfc, Lgamma}) {
    define_pointwise(table, {info(op).name}, Domain::ToFloat, [op](Tensor x) { return map(op, {x}); });
  }
  for (const ScalarOp op : {Floor, Ceil, Trunc, Round}) {
    define_pointwise(table, {op == Round ? "round" : info(op).name}, Domain::Numbers,
                     [op](Tensor x) { return is_float(x.dtype()) ? map(op, {x}) : x; });
  }
  const auto binary = [&](OpTable::Names names, Domain domain, ScalarOp op) {
    define_pointwise(table, names, domain, [op](Tensor a, Tensor b) { return map(op, {a, b}); });
  };
  binary({"atan2"}, Domain::ToFloat, Atan2);
  binary({"hypot"}, Domain::Floats, Hypot);
  binary({"copysign.Tensor", "copysign.Scalar"}, Domain::ToFloat, CopySign);
  binary({"pow.Tensor_Tensor"}, Domain::Floats, Pow);
  table.define({"pow.Scalar"}, pointwise({0, 1}, Domain::Floats,
                                         [](Call&, const Tensors& x) { return map(Pow, {x[0], x[1]}); }));
  define_pointwise(table, {"pow.Tensor_Scalar"}, {0, 1}, Domain::Numbers, [](Call& call, const Tensors& x) {
    return call.arg(1).is<Value*>() ? map(Pow, {x[0], x[1]}) : power(x[0], call.real(1));
  });
  binary({"bitwise_and.Tensor", "bitwise_and.Scalar", "bitwise_and.Scalar_Tensor"}, Domain::Integers, And);
  binary({"bitwise_or.Tensor", "bitwise_or.Scalar", "bitwise_or.Scalar_Tensor"}, Domain::Integers, Or);
  binary({"bitwise_xor.Tensor", "bitwise_xor.Scalar", "bitwise_xor.Scalar_Tensor"}, Domain::Integers, Xor);
  binary({"bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar", "bitwise_left_shift.Scalar_Tensor",
          "__lshift__.Tensor", "__lshift__.Scalar"},
         Domain::Numbers, ShiftLeft);
  binary({"bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar",
          "bitwise_right_shift.Scalar_Tensor", "__rshift__.Tensor", "__rshift__.Scalar"},
         Domain::Numbers, ShiftRight);
  define_pointwise(table, {"bitwise_not"}, Domain::Integers, [](Tensor x) { return ~x; });
  define_pointwise(table, {"rsqrt"}, Domain::ToFloat, [](Tensor x) { return rsqrt(x); });
  define_pointwise(table, {"frac"}, Domain::Floats, [](Tensor x) { return x - map(Trunc, {x}); });
  define_pointwise(table, {"deg2rad"}, Domain::ToFloat,
                   [](Tensor x) { return x * (std::numbers::pi / 180); });
  define_pointwise(table, {"rad2deg"}, Domain::ToFloat,
                   [](Tensor x) { return x * (180 / std::numbers::pi); });
  define_pointwise(table, {"sinc"}, Domain::ToFloat, [](Tensor x) {
    const Tensor angle = x * std::numbers::pi;
    return where(eq(x, 0), 1, map(Sin, {angle}) / angle);
  });
  define_pointwise(table, {"xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other"}, Domain::ToFloat,
                   [](Tensor x, Tensor y) { return where(eq(x, 0) & ~is_nan(y), 0, x * log(y)); });
  define_pointwise(table, {"logaddexp"}, Domain::Floats, [](Tensor a, Tensor b) {
    return where(eq(a, b) & eq(abs(a), kInfinity), a, maximum(a, b) + log1p(exp(-abs(a - b))));
  });
}

void define_predicates(OpTable& table) {
  const auto comparison = [&](std::string_view name, Tensor (*compare)(In, In)) {
    table.define(
        {concat(name, ".Tensor"), concat(name, ".Scalar")},
        [compare](Call& call) {
          const DType dtype = result_type(call, std::array{0, 1});
          return compare(widen(call.operand(0, dtype)), widen(call.operand(1, dtype)));
        },
        strides::elementwise);
  };
  comparison("eq", eq);
  comparison("ne", ne);
  comparison("lt", operator<);
  comparison("le", operator<=);
  comparison("gt", operator>);
  comparison("ge", operator>=);

  const auto test = [&](std::string_view name, Tensor (*predicate)(Tensor)) {
    table.define(
        {name},
        [predicate](Call& call) {
          const Tensor x = widen(call.tensor(0));
          return predicate(is_float(x.dtype()) ? x : cast(x, DType::F32));
        },
        strides::elementwise);
  };
  test("isnan", is_nan);
  test("isinf", [](Tensor x) { return eq(abs(x), kInfinity); });
  test("isposinf", [](Tensor x) { return eq(x, kInfinity); });
  test("isneginf", [](Tensor x) { return eq(x, -kInfinity); });
  test("signbit", [](Tensor x) { return map(CopySign, {1, x}) < 0; });

  for (const ScalarOp op : {And, Or, Xor}) {
    table.define(
        {concat("logical_", info(op).name)},
        [op](Call& call) { return map(op, {call.operand(0, DType::Bool), call.operand(1, DType::Bool)}); },
        strides::elementwise);
  }
  table.define(
      {"logical_not"}, [](Call& call) { return ~call.operand(0, DType::Bool); }, strides::elementwise);
}

void define_selection(OpTable& table) {
  const auto mask_at = [](Call& call, int position) {
    require(call.type(position).dtype == DType::Bool, "the mask is not bool");
    return call.tensor(position);
  };
  table.define(
      {"where.self"},
      [=](Call& call) {
        const DType dtype = result_type(call, std::array{1, 2});
        return where(mask_at(call, 0), call.operand(1, dtype), call.operand(2, dtype));
      },
      strides::elementwise);
  table.define({"masked_fill.Scalar", "masked_fill.Tensor"}, [=](Call& call) {
    require(!call.is_tensor(2) || call.type(2).rank() == 0, "the value is not a scalar");
    return where(mask_at(call, 1), call.operand(2, call.type(0).dtype), call.tensor(0));
  });
}

}  // namespace

void define_pointwise(OpTable& table, OpTable::Names names, std::vector<int> positions, Domain domain,
                      Formula formula) {
  table.define(names, pointwise(std::move(positions), domain, std::move(formula)), strides::elementwise);
}

Tensor scaled(Call& call, Tensor x, int position) {
  if (call.arg(position) == Attribute(1)) return x;
  require(is_float(x.dtype()) || !call.is_real(position), "a real number scales integers");
  return x * call.operand(position, x.dtype());
}

Tensor power(Tensor base, double exponent) {
  if (exponent == 0) return base.builder->constant(1.0, base.dtype(), base.sizes());
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (!is_float(base.dtype())) {
    require(exponent > 0 && exponent < 0x1p31, "the exponent of an integer is out of range");
    const Tensor even = power(base * base, std::floor(exponent / 2));
    return std::fmod(exponent, 2) == 0 ? even : even * base;
  }
  if (std::abs(exponent) == 0.5) return exponent > 0 ? sqrt(base) : rsqrt(base);
  if (exponent == -1 || exponent == -2) return 1 / power(base, -exponent);
  return map(Pow, {base, exponent});
}

void define_arithmetic(OpTable& table) {
  for (const auto define : {define_basic, define_division, define_extremes, define_functions,
                            define_predicates, define_selection}) {
    define(table);
  }
}

}  // namespace firesteel
