// The compiled backward of a variant, and the autograd node that runs it.
#pragma once

#include <map>
#include <mutex>

#include "passes/partition.h"
#include "torch/run/executable.h"
#include "torch/trace/trace.h"

namespace firesteel {

class Backward : public std::enable_shared_from_this<Backward> {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Gives gradients that can be differentiated in turn, from the tensor arguments, the random seeds
  /// and the outputs' gradients.
  using Rerun = std::function<std::vector<std::optional<at::Tensor>>(
      const std::vector<Argument>& args, const Tensors& seeds,
      const std::vector<std::optional<at::Tensor>>& tangents)>;

  /// `parts.backward` is in primitives, and `forward` is the program of `parts.forward`.
  Backward(Partition parts, const Program& forward, const TracedGraph& traced,
           const Capabilities& capabilities, const Settings& settings);

  /// Gives the forward's results their history.
  void attach(Arguments args, const Tensors& results, std::span<const int64_t> sizes);

  const Training& training() const { return training_; }
  /// The program for a call that has the gradients of all outputs.
  const Executable& executable() const { return *whole_; }
  Rerun rerun;

 private:
  class Node;
  struct Form {
    std::unique_ptr<Executable> executable;
    std::vector<bool> has_output;
  };

  const Form& form_for(const std::vector<bool>& is_given);

  Training training_;
  Graph graph_;
  Capabilities capabilities_;
  Settings settings_;
  // Positions among the arguments, or among the results.
  std::vector<Saved> saved_;
  std::vector<Saved> watched_;
  std::vector<Saved> seeds_;
  std::mutex mutex_;
  std::map<std::vector<bool>, Form> forms_;
  const Executable* whole_ = nullptr;
};

}  // namespace firesteel
