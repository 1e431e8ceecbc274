// Captures a segment of a program as CUDA graphs, and replays them.
//
// A graph has its addresses and sizes baked in, so there is one for each set of them that comes
// twice. Results are allocated outside it on every call, and so stay valid. Only temporaries lie in
// its pool, which all graphs of a stream share. Capturing runs nothing, so no effect is repeated.
#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>

#include "torch/run/frame.h"

namespace firesteel {

/// The private pools of PyTorch's allocator. Their C++ interface needs CUDA's headers.
struct PoolFunctions {
  using Id = std::pair<uint64_t, uint64_t>;

  std::function<Id()> create;
  std::function<void()> empty_cache;
  /// Until `end`, this thread allocates from the pool. Each `begin` needs a `release` in the end.
  std::function<void(int device, Id)> begin;
  std::function<void(int device, Id)> end;
  std::function<void(int device, Id)> release;
};
PoolFunctions& pool_functions();

/// PyTorch's allocator keeps each stream's blocks apart. So results that are allocated under this stream,
/// on which nothing ever runs, get the same addresses in each training step, whatever else is allocated
/// meanwhile. It stands for the current stream alone, which keeps their reuse in order. Inside someone
/// else's capture there is none.
std::optional<c10::Stream> stream_for_results(c10::Device device, bool is_backward);

class SegmentGraphs {
 public:
  SegmentGraphs(const Segment& segment, c10::Device device);
  SegmentGraphs(const SegmentGraphs&) = delete;
  SegmentGraphs& operator=(const SegmentGraphs&) = delete;
  ~SegmentGraphs();

  const Segment& segment() const { return segment_; }
  int64_t count() const;
  /// Gives false if the caller should run the steps itself.
  bool replay(Frame& frame);

 private:
  struct Capture;
  using Key = std::vector<int64_t>;
  struct HashKey {
    size_t operator()(const Key& key) const;
  };

  /// Gives whether many results have moved, as the saved values of a training step do.
  bool stage_what_moves(const Frame& frame);
  Key key_for(const Frame& frame, void* stream, bool stages) const;
  bool make_room();
  std::unique_ptr<Capture> capture(const Frame& frame, void* stream, bool stages) const;

  const Segment& segment_;
  c10::Device device_;
  mutable std::mutex mutex_;
  std::vector<void*> last_addresses_;
  std::vector<bool> is_staged_;                  // for each buffer of the boundary
  std::unordered_map<size_t, int64_t> sighted_;  // how often, by the hash of a key
  std::unordered_map<Key, std::unique_ptr<Capture>, HashKey> captures_;
  int64_t calls_ = 0;
  int64_t misses_ = 0;
  bool has_failed_ = false;
};

}  // namespace firesteel
