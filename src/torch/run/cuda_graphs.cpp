#include "torch/run/cuda_graphs.h"

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "codegen/cuda/driver.h"
#include "support/numbers.h"

namespace firesteel {
namespace {

using cuda::driver;
using cuda::Handle;
using cuda::succeed;

constexpr size_t kMaxCaptures = 256;
constexpr size_t kEarlyCaptures = 8;
/// A capture that this many calls have not used may make room for a new one.
constexpr int64_t kStaleCalls = 4096;
constexpr int64_t kMaxStagedBytes = int64_t{4} << 20;
constexpr int64_t kMaxStaged = 8;
/// Addresses that come round this often get a capture that copies nothing.
constexpr int64_t kOftenSighted = 16;
constexpr int64_t kMostMisses = 8;
constexpr int64_t kRestingCalls = 256;

/// The temporaries of all graphs that are replayed on one stream. They never run at once.
struct Pool {
  Pool(int device_index, Handle capture_stream) : device(device_index), stream(capture_stream) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (; uses > 0; --uses) pool_functions().release(device, *id);
  }

  std::mutex mutex;
  int device;
  Handle stream;
  std::optional<PoolFunctions::Id> id;
  int uses = 0;
};

/// What we keep for each of the caller's streams. PyTorch's own streams are shared in turn, so someone
/// else's work could end up in a capture.
struct Companions {
  std::weak_ptr<Pool> pool;
  Handle capture_stream = nullptr;
  std::array<Handle, 2> result_streams{};
};

void with_companions(int device, Handle stream, FunctionRef<void(Companions&)> use) {
  static std::mutex mutex;
  static auto* all = new std::map<std::pair<int, Handle>, Companions>();
  const std::scoped_lock lock(mutex);
  use((*all)[{device, stream}]);
}

Handle created(Handle& stream) {
  constexpr unsigned kNonBlocking = 1;
  if (stream == nullptr) succeed(driver().create_stream(&stream, kNonBlocking));
  return stream;
}

c10::Stream as_stream(c10::Device device, Handle stream) {
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(stream));
}

bool is_in_capture(Handle stream) {
  int status = 0;
  succeed(driver().is_capturing(stream, &status));
  return status != 0;
}

std::shared_ptr<Pool> pool_for(int device, Handle stream) {
  std::shared_ptr<Pool> pool;
  with_companions(device, stream, [&](Companions& own) {
    pool = own.pool.lock();
    if (!pool) own.pool = pool = std::make_shared<Pool>(device, created(own.capture_stream));
  });
  return pool;
}

/// The settings by which cuBLAS and cuDNN choose their kernels.
int64_t numeric_flags() {
  const at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Op op) {
    return static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, op));
  };
  int64_t flags = 0;
  for (const int64_t flag : {precision(at::Float32Op::MATMUL), precision(at::Float32Op::CONV),
                             static_cast<int64_t>(context.allowFP16ReductionCuBLAS()),
                             static_cast<int64_t>(context.allowBF16ReductionCuBLAS()),
                             int64_t{context.allowFP16AccumulationCuBLAS()},
                             int64_t{context.userEnabledCuDNN()}, int64_t{context.deterministicCuDNN()},
                             int64_t{context.benchmarkCuDNN()}, int64_t{context.deterministicAlgorithms()}}) {
    flags = flags * 16 + flag;
  }
  return flags;
}

}  // namespace

PoolFunctions& pool_functions() {
  static auto* functions = new PoolFunctions();
  return *functions;
}

std::optional<c10::Stream> stream_for_results(c10::Device device, bool is_backward) {
  const c10::DeviceGuard on_device(device);
  cuda::ensure_context(device.index());
  const Handle stream = current_stream(device);
  if (is_in_capture(stream)) return std::nullopt;
  Handle own = nullptr;
  bool is_new = false;
  with_companions(device.index(), stream, [&](Companions& companions) {
    Handle& kept = companions.result_streams[is_backward ? 1 : 0];
    is_new = kept == nullptr;
    own = created(kept);
  });
  // Eager steps may have left as much cached as the new stream is about to take.
  if (is_new && !is_backward) pool_functions().empty_cache();
  return as_stream(device, own);
}

struct SegmentGraphs::Capture {
  /// The graph works on a copy of a small buffer whose address keeps changing.
  struct Staged {
    Segment::Crossing crossing;
    void* copy;
    int64_t bytes;
  };

  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() {
    if (instance != nullptr) driver().destroy_instance(instance);
  }

  void launch(const Frame& frame, Handle stream) const {
    const std::scoped_lock lock(pool->mutex);
    for (const Staged& each : staged) {
      if (!each.crossing.is_created)
        succeed(driver().copy(each.copy, frame.data(each.crossing.buffer), each.bytes, stream));
    }
    succeed(driver().launch_graph(instance, stream));
    for (const Staged& each : staged) {
      if (each.crossing.is_created)
        succeed(driver().copy(frame.data(each.crossing.buffer), each.copy, each.bytes, stream));
    }
  }

  std::shared_ptr<Pool> pool;
  Handle instance = nullptr;
  std::vector<Staged> staged;
  int64_t last_call = 0;
};

size_t SegmentGraphs::HashKey::operator()(const Key& key) const {
  return std::accumulate(key.begin(), key.end(), size_t{0}, hash_combine);
}

SegmentGraphs::SegmentGraphs(const Segment& segment, c10::Device device)
    : segment_(segment),
      device_(device),
      last_addresses_(segment.boundary.size()),
      is_staged_(segment.boundary.size()) {}

SegmentGraphs::~SegmentGraphs() = default;

int64_t SegmentGraphs::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(captures_);
}

/// Weights move when blocks share a graph, but then they come round again, and are worth a capture each.
bool SegmentGraphs::stage_what_moves(const Frame& frame) {
  std::vector<size_t> moved;
  for (size_t k = 0; k < segment_.boundary.size(); ++k) {
    void* last = std::exchange(last_addresses_[k], frame.data(segment_.boundary[k].buffer));
    if (last != nullptr && last != last_addresses_[k]) moved.push_back(k);
  }
  const auto is_ours = [&](size_t k) {
    return segment_.boundary[k].is_created ||
           frame.program().buffers[segment_.boundary[k].buffer].type.is_given_up;
  };
  const int64_t results = std::ranges::count_if(moved, is_ours);
  if (results > kMaxStaged) std::erase_if(moved, is_ours);
  for (const size_t k : moved) {
    const Segment::Crossing& crossing = segment_.boundary[k];
    is_staged_[k] = (crossing.is_created || !crossing.is_written) &&
                    !frame.tensor(crossing.buffer).requires_grad() &&
                    frame.value(frame.program().buffers[crossing.buffer].bytes()) <= kMaxStagedBytes &&
                    (is_staged_[k] || std::ranges::count(is_staged_, true) < kMaxStaged);
  }
  return results > kMaxStaged / 2;
}

SegmentGraphs::Key SegmentGraphs::key_for(const Frame& frame, void* stream, bool stages) const {
  Key key{reinterpret_cast<int64_t>(stream), numeric_flags()};
  key.reserve(key.size() + frame.sizes().size() + is_staged_.size());
  key.insert(key.end(), frame.sizes().begin(), frame.sizes().end());
  for (size_t k = 0; k < is_staged_.size(); ++k)
    key.push_back(stages && is_staged_[k] ? -1 : reinterpret_cast<int64_t>(last_addresses_[k]));
  return key;
}

bool SegmentGraphs::make_room() {
  if (captures_.size() >= kMaxCaptures)
    std::erase_if(captures_,
                  [&](const auto& entry) { return entry.second->last_call + kStaleCalls < calls_; });
  return captures_.size() < kMaxCaptures;
}

std::unique_ptr<SegmentGraphs::Capture> SegmentGraphs::capture(const Frame& frame, void* stream,
                                                               bool stages) const {
  auto capture = std::make_unique<Capture>();
  capture->pool = pool_for(device_.index(), stream);
  Pool& pool = *capture->pool;
  const std::scoped_lock lock(pool.mutex);
  if (!pool.id) {
    pool_functions().empty_cache();  // what plain launches left there is of no use to a pool
    pool.id = pool_functions().create();
  }
  const c10::StreamGuard on_stream(as_stream(device_, pool.stream));
  pool_functions().begin(pool.device, *pool.id);
  ++pool.uses;
  const auto leave_pool = c10::make_scope_exit([&] { pool_functions().end(pool.device, *pool.id); });

  // The steps release buffers in this copy alone. It holds on to the staged ones until the end.
  Frame outer = frame;
  outer.forget_launches();
  outer.result_stream.reset();
  for (size_t k = 0; k < is_staged_.size(); ++k) {
    const Segment::Crossing& crossing = segment_.boundary[k];
    const int64_t bytes = frame.value(frame.program().buffers[crossing.buffer].bytes());
    if (!stages || !is_staged_[k] || frame.data(crossing.buffer) == nullptr) continue;
    outer.allocate(crossing.buffer);
    capture->staged.push_back({crossing, outer.data(crossing.buffer), bytes});
  }
  Handle graph = nullptr;
  const auto destroy_graph =
      c10::make_scope_exit([&] { graph == nullptr ? 0 : driver().destroy_graph(graph); });
  constexpr int kRelaxed = 2;  // other threads, and the allocator, may make any call meanwhile
  succeed(driver().begin_capture(pool.stream, kRelaxed));
  try {
    Frame(outer).run(segment_.begin, segment_.end);
  } catch (...) {
    driver().end_capture(pool.stream, &graph);
    throw;
  }
  succeed(driver().end_capture(pool.stream, &graph));
  succeed(driver().instantiate(&capture->instance, graph, 0));
  return capture;
}

bool SegmentGraphs::replay(Frame& frame) {
  const c10::DeviceGuard on_device(device_);
  cuda::ensure_context(device_.index());
  const Handle stream = current_stream(device_);

  const std::scoped_lock lock(mutex_);
  if (has_failed_ || is_in_capture(stream)) return false;
  // Getting ready for a replay has a cost, which is wasted while addresses do not come round again.
  if (misses_ >= kMostMisses) {
    misses_ = (misses_ + 1) % (kMostMisses + kRestingCalls);
    return false;
  }

  for (const Segment::Crossing& crossing : segment_.boundary) {
    if (crossing.is_created) frame.allocate(crossing.buffer);
  }
  ++calls_;
  const bool has_moved_results = stage_what_moves(frame);
  if (std::ssize(sighted_) > kStaleCalls) sighted_.clear();
  Key key = key_for(frame, stream, false);
  auto found = captures_.find(key);
  const bool stages = found == captures_.end() && std::ranges::count(is_staged_, true) != 0 &&
                      (++sighted_[HashKey()(key)] < kOftenSighted || captures_.size() >= kMaxCaptures / 4);
  if (stages) found = captures_.find(key = key_for(frame, stream, true));
  if (found == captures_.end()) {
    // A plain launch would hold its temporaries beside the pool's, so the first few are captured at once.
    const bool is_early = !captures_.empty() && captures_.size() < kEarlyCaptures && !has_moved_results;
    if ((++sighted_[HashKey()(key)] == 1 && !is_early) || !make_room()) {
      misses_ += has_moved_results ? 1 : 0;
      return false;
    }
    try {
      found = captures_.emplace(std::move(key), capture(frame, stream, stages)).first;
    } catch (const c10::OutOfMemoryError&) {
      sighted_.clear();
      return false;
    } catch (const std::exception& error) {
      TORCH_WARN("Firesteel could not capture a CUDA graph, and launches its kernels one by one: ",
                 error.what());
      has_failed_ = true;
      return false;
    }
  }
  found->second->last_call = calls_;
  misses_ = 0;
  found->second->launch(frame, stream);
  for (const Segment::Crossing& crossing : segment_.boundary) {
    if (crossing.is_released) frame.release(crossing.buffer);
  }
  return true;
}

}  // namespace firesteel
