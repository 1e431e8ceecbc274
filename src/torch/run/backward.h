// The compiled backward of a variant, and the autograd node that runs it.
#pragma once

#include <map>
#include <mutex>

#include "passes/partition.h"
#include "torch/autograd_nodes.h"
#include "torch/run/executable.h"
#include "torch/trace/trace.h"

namespace firesteel {

class Backward : public std::enable_shared_from_this<Backward> {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Gradients = std::vector<std::optional<at::Tensor>>;
  /// Runs the forward again and then its backward, from the arguments, the random seeds and the outputs'
  /// gradients.
  using Rerun = std::function<Gradients(const std::vector<Argument>& args, const Tensors& seeds,
                                        const Gradients& tangents)>;

  /// `parts.backward` is in primitives, and `forward` is the program of `parts.forward`.
  Backward(Partition parts, const Program& forward, const TracedGraph& traced,
           const Capabilities& capabilities, const Settings& settings);

  /// Gives the forward's plain results their history. The caller does so for wrappers, and then saves.
  NodePointer attach(Arguments args, const Tensors& results, std::span<const int64_t> sizes);
  static void save_results(torch::autograd::Node& node, const Tensors& results);

  const Training& training() const { return training_; }
  /// The program for a call that has the gradients of all outputs.
  const Executable& executable() const { return *whole_; }
  Rerun rerun;
  /// Gives the parts of the outputs' gradients, unless these have other types than were traced.
  std::function<std::optional<Gradients>(const Gradients&)> open_tangents;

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
