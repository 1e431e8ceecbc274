// Random numbers, as a pure function of a seed, the op's number and the element's position. They
// fuse like any pointwise op, and a backward pass can compute them again instead of saving them.
#include <bit>
#include <cmath>
#include <numbers>

#include "ir/ops/creation.h"

namespace firesteel {
namespace {

Tensor word(Tensor beside, uint64_t bits) {
  return beside.builder->constant(std::bit_cast<int64_t>(bits), DType::I64);
}

/// The bits of `x` from `first` up. The IR's own shift extends the sign.
Tensor bits_from(Tensor x, int first) {
  return map(ScalarOp::ShiftRight, {x, word(x, first)}) & word(x, ~uint64_t{0} >> first);
}

/// Output number `position` of the SplitMix64 generator that starts at `state`.
Tensor split_mix(Tensor state, Tensor position) {
  const auto stir = [](Tensor x, int shift) { return map(ScalarOp::Xor, {x, bits_from(x, shift)}); };
  const Tensor x = state + position * word(state, 0x9E3779B97F4A7C15);
  return stir(stir(stir(x, 30) * word(x, 0xBF58476D1CE4E5B9), 27) * word(x, 0x94D049BB133111EB), 31);
}

/// The tracer puts the seed and the op's number after the schema's arguments.
Tensor random_bits(Call& call, const Sizes& sizes, int draw = 0) {
  const int last = static_cast<int>(call.node().args.size()) - 1;
  const Tensor stream = split_mix(call.tensor(last - 1), call.iota(call.integer(last) * 2 + draw));
  return split_mix(stream, call.iota(flatten(indices_over(sizes), sizes), sizes));
}

/// In [0, 1), with no more digits than `dtype` has, so that rounding cannot reach one.
Tensor unit_interval(Tensor bits, DType dtype) {
  require(is_float(dtype), "it is lowered for floats");
  const int digits = dtype == DType::F64 ? 53 : dtype == DType::F32 ? 24 : dtype == DType::F16 ? 11 : 8;
  const Tensor high = cast(bits_from(bits, 64 - digits), dtype == DType::F64 ? DType::I64 : DType::I32);
  return cast(high, compute_type(dtype)) * std::ldexp(1.0, -digits);
}

Tensor uniform(Call& call, const Sizes& sizes, DType dtype) {
  return unit_interval(random_bits(call, sizes), dtype);
}

/// By the Box-Muller transform.
Tensor normal(Call& call, const Sizes& sizes, DType dtype) {
  const DType wide = compute_type(dtype);
  const Tensor radius = sqrt(log(1 - uniform(call, sizes, wide)) * -2);
  return radius *
         map(ScalarOp::Cos, {unit_interval(random_bits(call, sizes, 1), wide) * (2 * std::numbers::pi)});
}

Tensor coin(Call& call, double chance) {
  require(chance >= 0 && chance <= 1, "the probability is out of range");
  return uniform(call, call.type(0).sizes, DType::F32) < chance;
}

Results dropout(Call& call) {
  const Tensor x = call.floats(0);
  const double chance = call.has(2) && !call.flag(2) ? 1 : 1 - call.real(1);
  const Tensor kept = coin(call, chance);
  return {cast(x * cast(kept, x.dtype()) * (chance == 0 ? 0 : 1 / chance), call.type(0).dtype), kept};
}

void define_distribution(OpTable& table, std::string_view name, Tensor (*draw)(Call&, const Sizes&, DType)) {
  table.define_random({name}, [draw](Call& call) {
    const DType dtype = dtype_option(call, 1, call.default_float());
    return cast(draw(call, checked_sizes(call, 0), dtype), dtype);
  });
  table.define_random(
      {concat(name, "_like")},
      [draw](Call& call) {
        const DType dtype = dtype_option(call, 1, call.type(0).dtype);
        return cast(draw(call, call.type(0).sizes, dtype), dtype);
      },
      strides::by_format(5));
}

}  // namespace

void define_random(OpTable& table) {
  table.define_library({"randint", "randint.low"});
  define_distribution(table, "rand", uniform);
  define_distribution(table, "randn", normal);
  table.define_random({"native_dropout"}, dropout, strides::preserved);
  table.define_random(
      {"bernoulli.p"}, [](Call& call) { return cast(coin(call, call.real(1)), call.type(0).dtype); },
      strides::contiguous);
}

}  // namespace firesteel
