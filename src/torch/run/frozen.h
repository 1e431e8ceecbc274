// With `freeze`: what is computed from weights alone, once for each set of them.
#pragma once

#include <map>
#include <mutex>

#include "torch/run/executable.h"

namespace firesteel {

class FrozenValues {
 public:
  /// Takes those values out of `graph`, which is in primitives. `frozen` are positions among its inputs.
  FrozenValues(Graph& graph, std::vector<int> frozen, const Capabilities& capabilities,
               const Settings& settings);

  void append_to(std::vector<at::Tensor>& inputs, std::span<int64_t> sizes);

 private:
  struct Entry {
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
    std::vector<at::Tensor> values;
  };

  std::vector<int> frozen_;
  std::unique_ptr<Executable> executable_;
  std::mutex mutex_;
  /// By where the weights lie, since blocks share a graph.
  std::map<std::vector<const void*>, Entry> entries_;
};

}  // namespace firesteel
