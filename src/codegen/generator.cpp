#include "codegen/generator.h"

#include <algorithm>

#include <map>
#include <mutex>

#include <future>
#include "support/digest.h"
#include "support/parallel.h"
#include "support/text.h"

namespace firesteel {
namespace {

using LoadedKernels = std::vector<std::shared_ptr<const LoadedKernel>>;

using Code = std::shared_ptr<void>;

/// The code of live programs, and that which some thread is compiling.
class CodePool {
 public:
  /// Gives nothing if the caller is to provide the code. It must then call `settle`.
  std::optional<std::shared_future<Code>> find_or_claim(const std::string& key, std::promise<Code>& promise) {
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_[key];
    if (entry.coming.valid()) return entry.coming;
    if (Code code = entry.code.lock()) {
      promise.set_value(std::move(code));
      return promise.get_future();
    }
    entry.coming = promise.get_future();
    return std::nullopt;
  }

  /// Null code says that compiling has failed.
  void settle(const std::string& key, std::promise<Code>& promise, const Code& code) {
    const std::scoped_lock lock(mutex_);
    entries_[key] = {code, {}};
    promise.set_value(code);
  }

  void drop_unloaded() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) {
      return entry.second.code.expired() && !entry.second.coming.valid();
    });
  }

 private:
  struct Entry {
    std::weak_ptr<void> code;
    std::shared_future<Code> coming;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

/// Kernels are compiled in batches, so a kernel's entry only names the entry that holds its object file.
class StoredKernels {
 public:
  StoredKernels(const Generator& generator, cache::Store& store)
      : generator_(generator), store_(store), context_{{"target", generator.identity()}} {}

  Code load(const NamedKernel& kernel) {
    const std::optional<std::string> name = store_.read(key_for(kernel));
    if (!name) return nullptr;
    Code& code = objects_[*name];
    if (const auto object = code ? std::nullopt : store_.read({"object", *name, context_}))
      code = generator_.load(*object);
    return code;
  }

  void save(std::span<const NamedKernel> kernels, const std::string& object) const {
    const std::string name = digest(object);
    store_.write({"object", name, context_}, object);
    for (const NamedKernel& kernel : kernels) store_.write(key_for(kernel), name);
  }

 private:
  cache::Key key_for(const NamedKernel& kernel) const {
    return {"kernel", concat(kernel.name, '\n', generator_.essence(*kernel.kernel)), context_};
  }

  const Generator& generator_;
  cache::Store& store_;
  cache::Record context_;
  std::map<std::string, Code> objects_;
};

size_t size_of(const Kernel& kernel) {
  size_t size = 0;
  for (const Nest* nest : kernel.nests()) {
    for (const Stage& stage : nest->stages) size += (stage.body.size() + 8) * (nest->source ? 3 : 1);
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

/// Loads or compiles the code of the `wanted` kernels.
void provide(const Generator& generator, const std::vector<NamedKernel>& kernels, std::vector<size_t> wanted,
             int64_t threads, cache::Store* store, Progress& progress, std::vector<Code>& codes) {
  std::optional<StoredKernels> stored;
  if (store != nullptr) {
    stored.emplace(generator, *store);
    for (const size_t k : wanted) codes[k] = stored->load(kernels[k]);
    progress.kernels_loaded +=
        static_cast<int64_t>(std::erase_if(wanted, [&](size_t k) { return codes[k] != nullptr; }));
  }
  const std::vector<std::vector<size_t>> batches = deal(wanted, kernels, threads);
  std::vector<std::string> objects(batches.size());
  in_parallel(batches.size(), threads, [&](size_t number) {
    std::vector<NamedKernel> members;
    for (const size_t k : batches[number]) members.push_back(kernels[k]);
    objects[number] = generator.compile(members);
    if (stored) stored->save(members, objects[number]);
    progress.kernels_compiled += std::ssize(members);
  });
  for (size_t number = 0; number < batches.size(); ++number) {
    const Code code = generator.load(objects[number]);
    for (const size_t k : batches[number]) codes[k] = code;
  }
}

}  // namespace

NamedKernel Generator::named(const Kernel& kernel) const {
  const bool reduces = std::ranges::any_of(
      kernel.stages, [](const Stage& stage) { return stage.form == Stage::Form::Reduce; });
  const Stage::Form form = reduces ? Stage::Form::Reduce : kernel.stages[0].form;
  return {&kernel,
          concat("firesteel_", kernel.source ? "tiles" : name_of(form), '_', digest(essence(kernel)))};
}

LoadedKernels compile_kernels(const Generator& generator, const std::vector<NamedKernel>& kernels,
                              int64_t threads, cache::Store* store, Progress& progress) {
  static auto* pool = new CodePool();  // programs may outlive static destructors
  // Each folder must come to hold all that was compiled for it.
  const std::string prefix =
      digest(concat(generator.identity(), generator.place(), store ? store->folder() : ""));
  pool->drop_unloaded();
  std::vector<Code> codes(kernels.size());
  std::vector<std::promise<Code>> promises(kernels.size());
  std::vector<std::optional<std::shared_future<Code>>> of_others;
  std::vector<size_t> own;
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (!of_others.emplace_back(pool->find_or_claim(prefix + kernels[k].name, promises[k]))) own.push_back(k);
  }
  std::exception_ptr failure;
  try {
    provide(generator, kernels, own, threads, store, progress, codes);
  } catch (...) {
    failure = std::current_exception();
  }
  for (const size_t k : own) pool->settle(prefix + kernels[k].name, promises[k], codes[k]);
  if (failure) std::rethrow_exception(failure);

  LoadedKernels loaded;
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (const auto& coming = of_others[k]) codes[k] = coming->get();
    if (!codes[k]) provide(generator, kernels, {k}, 1, store, progress, codes);  // the other thread failed
    loaded.push_back(generator.bind(kernels[k], codes[k]));
  }
  return loaded;
}

}  // namespace firesteel
