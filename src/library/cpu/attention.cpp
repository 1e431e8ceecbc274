// Streaming attention with queries along the vector lanes. The softmax then needs no work across
// lanes, keys are read in place, and the weights come out already packed for the second product.
#include <atomic>
#include <limits>

#include "library/cpu/blocked_product.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kBlockKeys = 96;

Matrix head_of(const Strided& x, int64_t batch, int64_t head) {
  return {x.at(batch * x.strides[0] + head * x.strides[1]), x.dtype, x.strides[2], 1};
}

class Worker {
 public:
  Worker(const Microkernels& kernels, const AttentionOperands& operands, Epilogue epilogue)
      : kernels_(kernels),
        operands_(operands),
        epilogue_(epilogue),
        features_(operands.query.sizes[3]),
        padded_features_(round_up(features_, kernels.lanes)) {
    thread_local Scratch memory;
    const int64_t width = kernels.lanes * kernels.panel_vectors;
    queries_ = memory.reserve<float>((2 * padded_features_ + 3 * kBlockKeys + 2) * width +
                                     kBlockKeys * padded_features_);
    result_ = queries_ + padded_features_ * width;
    scores_ = result_ + padded_features_ * width;
    bias_ = scores_ + kBlockKeys * width;
    highest_ = bias_ + kBlockKeys * width;
    total_ = highest_ + width;
    values_ = total_ + width;
  }

  void attend(int64_t batch_and_head, Span queries) {
    const int64_t heads = operands_.query.sizes[1];
    const int64_t batch = batch_and_head / heads;
    const int64_t head = batch_and_head % heads;
    const int64_t vectors = ceil_div(queries.size(), kernels_.lanes);
    const int64_t width = vectors * kernels_.lanes;
    kernels_.transpose(head_of(operands_.query, batch, head).block(queries, {0, features_}), queries_, width);
    std::fill_n(highest_, width, -std::numeric_limits<float>::infinity());
    std::fill_n(total_, width, 0.0F);

    const Span all{0,
                   operands_.causal ? std::min(operands_.key.sizes[2], queries.end) : operands_.key.sizes[2]};
    const int64_t blocks = ceil_div(all.size(), kBlockKeys);
    for (int64_t block = 0; block < blocks; ++block)
      add_keys(batch, head, queries, all.part(block, blocks, kTileRows));

    kernels_.normalize(result_, features_, vectors, total_);
    kernels_.transpose({result_, DType::F32, width, features_, queries.size()}, queries_, padded_features_);
    epilogue_({queries_, padded_features_, batch_and_head, queries.begin, queries.end, 0, features_});
  }

 private:
  void add_keys(int64_t batch, int64_t head, Span queries, Span keys) {
    const int64_t shared_head = head / (operands_.query.sizes[1] / operands_.key.sizes[1]);
    const int64_t vectors = ceil_div(queries.size(), kernels_.lanes);
    const int64_t width = vectors * kernels_.lanes;
    const Rows key_rows = head_of(operands_.key, batch, shared_head).block(keys, {0, features_});
    // Values are read down their columns, which must not all fall into one cache set.
    head_of(operands_.value, batch, shared_head)
        .pack(kernels_, keys, {0, features_}, values_, padded_features_);
    kernels_.multiply({.a = static_cast<const float*>(key_rows.data),
                       .a_row_stride = key_rows.stride,
                       .a_depth_stride = 1,
                       .b = queries_,
                       .c = scores_,
                       .c_stride = width,
                       .rows = keys.size(),
                       .vectors = vectors,
                       .depth = features_});
    const bool has_bias = operands_.bias.data != nullptr;
    if (has_bias) kernels_.transpose(head_of(operands_.bias, batch, head).block(queries, keys), bias_, width);
    const bool is_first = keys.begin == 0;
    kernels_.softmax_step({.scores = scores_,
                           .bias = has_bias ? bias_ : nullptr,
                           .keys = keys.size(),
                           .vectors = vectors,
                           .scale = operands_.scale,
                           .first_visible = operands_.causal ? keys.begin - queries.begin : -keys.size(),
                           .highest = highest_,
                           .total = total_,
                           .result = result_,
                           .features = is_first ? 0 : features_});
    kernels_.multiply({.a = values_,
                       .a_row_stride = 1,
                       .a_depth_stride = padded_features_,
                       .b = scores_,
                       .c = result_,
                       .c_stride = width,
                       .rows = features_,
                       .vectors = vectors,
                       .depth = keys.size(),
                       .accumulate = !is_first});
  }

  const Microkernels& kernels_;
  const AttentionOperands& operands_;
  Epilogue epilogue_;
  int64_t features_;
  int64_t padded_features_;
  float* queries_;
  float* result_;
  float* scores_;
  float* bias_;
  float* highest_;
  float* total_;
  float* values_;
};

}  // namespace

void attention(const Machine& machine, const AttentionOperands& operands, Epilogue epilogue) {
  const int64_t lanes = machine.kernels.lanes;
  const Span queries{0, operands.query.sizes[2]};
  const int64_t heads = operands.query.sizes[0] * operands.query.sizes[1];
  const int64_t panels = ceil_div(queries.size(), lanes * machine.kernels.panel_vectors);
  const int64_t cycles =
      heads * ceil_div(queries.size(), lanes) * operands.key.sizes[2] * operands.query.sizes[3];
  const int64_t threads = std::min(threads_for(machine.threads, cycles), heads * panels);
  // Causal panels differ in cost, so threads take work as they go: whole heads if there are enough.
  const int64_t share = heads >= 4 * threads ? panels : 1;
  std::atomic<int64_t> next = 0;
  machine.threads.run(threads, [&](int64_t) {
    Worker worker(machine.kernels, operands, epilogue);
    for (int64_t first = next.fetch_add(share); first < heads * panels; first = next.fetch_add(share)) {
      for (int64_t task = first; task < first + share; ++task)
        worker.attend(task / panels, queries.part(panels - 1 - task % panels, panels, lanes));
    }
  });
}

}  // namespace firesteel::cpu
