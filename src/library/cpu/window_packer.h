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

class WindowPacker {
 public:
  WindowPacker(const Microkernels& kernels, const Strided& input, const Point& window,
               const ConvolutionGeometry& geometry);

  int64_t taps() const { return std::ssize(shifts_); }
  /// The panel will have the vectors of each tap together, for each channel. Columns count through all
  /// images. The result is valid until the next call on this thread.
  Windows describe(Span channels, Span columns) const;

 private:
  struct Stretch;
  WindowRun run_of(const Stretch& stretch, const Point& shift) const;

  const Microkernels& kernels_;
  const Strided& input_;
  ConvolutionGeometry geometry_;
  std::vector<Point> shifts_;  // of each tap within the window, with the dilation
};

}  // namespace firesteel::cpu
