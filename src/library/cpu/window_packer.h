// Lays the windows of a convolution out as the columns of a panel.
#pragma once

#include <vector>

#include "library/cpu/blocked_product.h"

namespace firesteel::cpu {

using Point = std::array<int64_t, 3>;

inline Point point_at(int64_t position, const Point& sizes) {
  return {position / (sizes[1] * sizes[2]), position / sizes[2] % sizes[1], position % sizes[2]};
}

inline Point window_of(const Strided& weight) { return {weight.sizes[2], weight.sizes[3], weight.sizes[4]}; }

/// Which of `count` steps from `first` on lie within a row of `size` elements.
inline Span steps_inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  Span inside{0, count};
  while (inside.size() > 0 && first + inside.begin * step < 0) ++inside.begin;
  while (inside.size() > 0 && first + (inside.end - 1) * step >= size) --inside.end;
  return inside;
}

class WindowPacker {
 public:
  WindowPacker(const Microkernels& kernels, const Strided& input, const Point& window,
               const ConvolutionGeometry& geometry)
      : kernels_(kernels), input_(input), window_(window), geometry_(geometry) {}

  int64_t taps() const { return window_[0] * window_[1] * window_[2]; }
  /// The panel will have the vectors of each tap together, for each channel. Columns count through all
  /// images. The result is valid until the next call on this thread.
  Windows describe(Span channels, Span columns) const;

 private:
  struct Stretch;
  void list_stretches(Span columns, std::vector<Stretch>& stretches) const;

  const Microkernels& kernels_;
  const Strided& input_;
  Point window_;
  const ConvolutionGeometry& geometry_;
};

}  // namespace firesteel::cpu
