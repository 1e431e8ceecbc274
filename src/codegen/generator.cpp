#include "codegen/generator.h"

#include <algorithm>

#include <map>
#include <mutex>

#include "support/digest.h"
#include "support/parallel.h"
#include "support/text.h"

namespace firesteel {
namespace {

using LoadedKernels = std::vector<std::shared_ptr<const LoadedKernel>>;

/// The kernels of live programs.
class KernelPool {
 public:
  std::shared_ptr<const LoadedKernel> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = kernels_.find(key);
    return found == kernels_.end() ? nullptr : found->second.lock();
  }

  void add(const std::string& prefix, const std::vector<NamedKernel>& names, const LoadedKernels& loaded) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(kernels_, [](const auto& entry) { return entry.second.expired(); });
    for (size_t k = 0; k < names.size(); ++k) kernels_[prefix + names[k].name] = loaded[k];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const LoadedKernel>> kernels_;
};

/// Kernels are compiled in batches, so a kernel's entry only names the entry that holds its object file.
class StoredKernels {
 public:
  StoredKernels(const Generator& generator, cache::Store& store)
      : generator_(generator), store_(store), context_{{"target", generator.identity()}} {}

  std::shared_ptr<const LoadedKernel> load(const NamedKernel& kernel) {
    const std::optional<std::string> name = store_.read(key_for(kernel));
    if (!name) return nullptr;
    std::shared_ptr<void>& code = objects_[*name];
    if (const auto object = code ? std::nullopt : store_.read({"object", *name, context_}))
      code = generator_.load(*object);
    return code ? generator_.bind(kernel, code) : nullptr;
  }

  void save(std::span<const NamedKernel> kernels, const std::string& object) const {
    const std::string name = digest(object);
    store_.write({"object", name, context_}, object);
    for (const NamedKernel& kernel : kernels) store_.write(key_for(kernel), name);
  }

 private:
  cache::Key key_for(const NamedKernel& kernel) const {
    return {"kernel", concat(kernel.name, '\n', *kernel.kernel), context_};
  }

  const Generator& generator_;
  cache::Store& store_;
  cache::Record context_;
  std::map<std::string, std::shared_ptr<void>> objects_;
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

LoadedKernels compile_kernels(const Generator& generator, const std::vector<NamedKernel>& kernels,
                              int64_t threads, cache::Store* store, Progress& progress) {
  static auto* pool = new KernelPool();  // programs may outlive static destructors
  // Each folder must come to hold all that was compiled for it.
  const std::string prefix =
      digest(concat(generator.identity(), generator.place(), store ? store->folder() : ""));
  std::optional<StoredKernels> stored;
  if (store != nullptr) stored.emplace(generator, *store);
  LoadedKernels loaded;
  std::vector<size_t> missing;
  for (const NamedKernel& kernel : kernels) {
    std::shared_ptr<const LoadedKernel>& found = loaded.emplace_back(pool->find(prefix + kernel.name));
    if (!found && stored) {
      found = stored->load(kernel);
      progress.kernels_loaded += found ? 1 : 0;
    }
    if (!found) missing.push_back(loaded.size() - 1);
  }

  const std::vector<std::vector<size_t>> batches = deal(missing, kernels, threads);
  std::vector<std::string> objects(batches.size());
  in_parallel(batches.size(), threads, [&](size_t number) {
    std::vector<NamedKernel> members;
    for (const size_t k : batches[number]) members.push_back(kernels[k]);
    objects[number] = generator.compile(members);
    if (stored) stored->save(members, objects[number]);
    progress.kernels_compiled += std::ssize(members);
  });
  for (size_t number = 0; number < batches.size(); ++number) {
    const std::shared_ptr<void> code = generator.load(objects[number]);
    for (const size_t k : batches[number]) loaded[k] = generator.bind(kernels[k], code);
  }
  pool->add(prefix, kernels, loaded);
  return loaded;
}

}  // namespace firesteel
