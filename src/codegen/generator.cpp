#include "codegen/generator.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>

#include "support/digest.h"
#include "support/text.h"

namespace firesteel {
namespace {

/// The kernels of live programs.
class KernelPool {
 public:
  std::shared_ptr<const LoadedKernel> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = kernels_.find(key);
    return found == kernels_.end() ? nullptr : found->second.lock();
  }

  void add(const std::string& prefix, const std::vector<NamedKernel>& names,
           const CompiledKernels& compiled) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(kernels_, [](const auto& entry) { return entry.second.expired(); });
    for (size_t k = 0; k < names.size(); ++k) kernels_[prefix + names[k].name] = compiled.kernels[k];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const LoadedKernel>> kernels_;
};

size_t size_of(const Kernel& kernel) {
  size_t size = 0;
  for (const Nest* nest : kernel.nests()) {
    for (const Stage& stage : nest->stages) size += stage.body.size() + 8;
  }
  return size;
}

/// Each object file has a fixed cost, so a thread gets one, and the largest kernels are dealt first.
std::vector<std::vector<size_t>> deal(std::vector<size_t> missing, const std::vector<NamedKernel>& kernels,
                                      int64_t threads) {
  std::ranges::stable_sort(missing, std::greater(), [&](size_t k) { return size_of(*kernels[k].kernel); });
  std::vector<std::vector<size_t>> batches(std::min<size_t>(missing.size(), threads));
  std::vector<size_t> loads(batches.size());
  for (const size_t k : missing) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += size_of(*kernels[k].kernel);
    batches[lightest - loads.begin()].push_back(k);
  }
  return batches;
}

}  // namespace

NamedKernel named(const Kernel& kernel) {
  const bool reduces = std::ranges::any_of(
      kernel.stages, [](const Stage& stage) { return stage.form == Stage::Form::Reduce; });
  const Stage::Form form = reduces ? Stage::Form::Reduce : kernel.stages[0].form;
  return {&kernel, concat("firesteel_", name_of(form), '_', digest(concat(kernel)))};
}

CompiledKernels compile_kernels(const Generator& generator, const std::vector<NamedKernel>& kernels,
                                int64_t threads) {
  static auto* pool = new KernelPool();  // programs may outlive static destructors
  const std::string prefix = concat(digest(generator.identity()), generator.place());
  CompiledKernels result;
  std::vector<size_t> missing;
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (!result.kernels.emplace_back(pool->find(prefix + kernels[k].name))) missing.push_back(k);
  }
  result.newly_compiled = std::ssize(missing);
  if (missing.empty()) return result;

  const std::vector<std::vector<size_t>> batches = deal(missing, kernels, threads);
  const auto compile = [&](const std::vector<size_t>& batch) {
    std::vector<NamedKernel> members;
    for (const size_t k : batch) members.push_back(kernels[k]);
    return generator.compile(members);
  };
  std::vector<std::future<std::string>> objects;
  for (const std::vector<size_t>& batch : batches)
    objects.push_back(
        std::async(objects.empty() ? std::launch::deferred : std::launch::async, compile, batch));
  for (size_t number = 0; number < batches.size(); ++number) {
    const std::shared_ptr<void> code = generator.load(objects[number].get());
    for (const size_t k : batches[number]) result.kernels[k] = generator.bind(kernels[k], code);
  }
  pool->add(prefix, kernels, result);
  return result;
}

}  // namespace firesteel
