#include <algorithm>

#include "passes/rewriter.h"

namespace firesteel {
namespace {

constexpr int64_t kFewResults = 64;
constexpr int64_t kLongReduction = int64_t{1} << 17;
constexpr int64_t kChunk = 4096;

/// A chunk size near the preferred one that divides `length`, so that nothing is padded.
int64_t chunk_for(const Expr& length) {
  for (int64_t chunk = kChunk; chunk > kChunk / 16; --chunk) {
    if (divide_exactly(length, chunk)) return chunk;
  }
  return kChunk;
}

Tensor in_two_steps(Combiner combiner, Tensor source, const Sizes& kept) {
  const int rank = static_cast<int>(kept.size());
  const Expr length = product(std::span(source.sizes()).subspan(rank));
  Sizes sizes = kept;
  sizes.push_back(length);
  const Tensor flat = reshape(source, sizes);
  const int64_t chunk = chunk_for(length);
  sizes.back() = ceildiv(length, chunk);
  sizes.emplace_back(chunk);
  Sizes index = indices_over(sizes);
  index[rank] = index[rank] * chunk + index[rank + 1];
  index.pop_back();
  const Tensor identity = source.builder->constant(identity_of(combiner, source.dtype()), source.dtype());
  const Tensor chunks = piecewise(sizes, {{flat, index, {length - 1 - index[rank]}}, {identity, {}, {}}});
  return reduce(combiner, reduce(combiner, chunks, {rank + 1}, false), {rank}, false);
}

}  // namespace

void split_reductions(Graph& graph, PassContext& context) {
  rewrite(graph, context, [](Node& node, Builder& builder) -> std::vector<Value*> {
    if (node.primitive != Primitive::Reduce || finds_position(combiner_of(node))) return {};
    const Tensor source = builder.wrap(node.operand(1));
    const int64_t results = node.result()->type.numel().hint();
    if (results == 0 || results >= kFewResults || source.numel().hint() / results < kLongReduction) return {};
    return {in_two_steps(combiner_of(node), source, node.result()->type.sizes).value};
  });
}

}  // namespace firesteel
