#include "torch/run/frozen.h"

#include "passes/freeze.h"

namespace firesteel {

FrozenValues::FrozenValues(Graph& graph, std::vector<int> frozen, const Capabilities& capabilities,
                           const Settings& settings)
    : frozen_(std::move(frozen)) {
  const size_t first_new = graph.inputs.size();
  const Graph once = split_frozen(graph, frozen_);
  const std::vector<int> uses = count_uses(once);
  std::erase_if(frozen_, [&](int input) { return uses[once.inputs[input]->id] == 0; });
  Settings plain = settings;
  plain.cuda_graphs = false;
  executable_ = std::make_unique<Executable>(schedule(once, capabilities), plain);
  for (size_t k = first_new; const View& result : executable_->program().results)
    take_layout(graph.inputs[k++]->type, result);
}

void FrozenValues::append_to(std::vector<at::Tensor>& inputs, std::span<int64_t> sizes) {
  if (frozen_.empty()) return;
  // An entry's weak pointers keep any other storage from getting those addresses.
  std::vector<const void*> key;
  for (const int input : frozen_)
    key.insert(key.end(), {inputs[input].storage().unsafeGetStorageImpl(), inputs[input].const_data_ptr()});
  const std::scoped_lock lock(mutex_);
  if (!entries_.contains(key)) {
    std::erase_if(entries_, [](const auto& entry) {
      return std::ranges::any_of(entry.second.storages,
                                 [](const auto& storage) { return storage.expired(); });
    });
    Entry entry{.values = executable_->run(inputs, sizes)};
    for (const int input : frozen_) entry.storages.push_back(inputs[input].storage().getWeakStorageImpl());
    // A later call may be on another stream.
    for (const at::Tensor& value : entry.values) {
      if (!value.is_cpu())
        c10::impl::getDeviceGuardImpl(value.device().type())->getStream(value.device()).synchronize();
    }
    entries_[key] = std::move(entry);
  }
  std::ranges::copy(entries_[key].values, std::back_inserter(inputs));
}

}  // namespace firesteel
