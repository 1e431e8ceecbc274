// One compiled form of a Dynamo graph, for the calls that meet its signature.
#pragma once

#include "ir/specialize.h"
#include "torch/run/backward.h"
#include "torch/run/executable.h"
#include "torch/run/frozen.h"
#include "torch/trace/trace.h"

namespace firesteel {

struct StageTime {
  std::string stage;
  double seconds;
};

/// Where the user's passes come in.
struct Stages {
  /// Is called with "joint" and "forward", and for training with "backward" too.
  FunctionRef<void(std::string_view stage, Graph&)> run;
  FunctionRef<void(std::string_view pass, const Graph&)> after_lowering_pass;
};

/// The programs that a call runs.
struct Code {
  FixedSizes sizes;
  Sizes guards;  // that lowering for those sizes added to the variant's
  size_t symbol_count = 0;
  std::unique_ptr<Executable> executable;
  std::shared_ptr<Backward> backward;
  std::unique_ptr<FrozenValues> frozen;

  bool serves(std::span<const int64_t> values) const;
};

class Variant {
 public:
  using Returned = std::variant<at::Tensor, int64_t, bool>;

  /// This one only recognises the calls for which tracing failed.
  explicit Variant(const TracedGraph& traced);
  Variant(TracedGraph& traced, const Settings& settings, const Stages& stages);

  const std::vector<at::Tensor>& captured() const { return captured_; }
  size_t size_count() const { return symbol_count_ + 2; }
  /// `args` ends with the captured tensors.
  bool matches(Arguments args, std::span<int64_t> sizes) const { return signature_.matches(args, sizes); }
  std::vector<Returned> run(Arguments args, std::span<int64_t> sizes) const;

  /// The program for any size, and then those for `compile_sizes`. There is none if tracing failed.
  const std::vector<Code>& codes() const { return codes_; }
  /// Why some of `compile_sizes` got no program.
  const std::vector<std::string>& skipped_sizes() const { return skipped_sizes_; }
  const Sizes& guards() const { return signature_.guards; }
  const std::vector<StageTime>& times() const { return times_; }

 private:
  void add_codes_for_sizes(const Partition& parts, const TracedGraph& traced, const Settings& settings);

  void note_write(Arguments args, int position) const;

  at::Tensor wrapper_for(const OutputRecipe& recipe, Arguments args, const std::vector<Returned>& returned,
                         std::span<const int64_t> sizes) const;

  Signature signature_;
  std::vector<at::Tensor> captured_;
  std::vector<int> input_arguments_;
  std::multimap<int, int> wrappers_;
  std::vector<OutputRecipe> outputs_;
  size_t hidden_outputs_;
  size_t symbol_count_;
  std::vector<Code> codes_;
  std::vector<std::string> skipped_sizes_;
  std::vector<StageTime> times_;
};

}  // namespace firesteel
