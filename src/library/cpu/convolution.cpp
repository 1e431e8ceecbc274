// Convolution as weights[channels, depth] * windows[depth, positions]. The weights are read in
// place, and the windows are only ever laid out one panel at a time.
#include "library/cpu/convolutions.h"
#include "library/cpu/window_packer.h"

namespace firesteel::cpu {

namespace {

/// With a window of one element, the rows of a dense image are one long row.
Convolution with_joined_rows(Convolution convolution) {
  auto& [input, weight, geometry, epilogue] = convolution;
  constexpr Point kOnes{1, 1, 1};
  if (window_of(weight) == kOnes && geometry.stride == kOnes && geometry.padding == Point{} &&
      geometry.result == Point{input.sizes[2], input.sizes[3], input.sizes[4]} &&
      input.strides[3] == input.sizes[4]) {
    geometry.result[2] = input.sizes[4] *= input.sizes[3];
    geometry.result[1] = input.sizes[3] = 1;
  }
  return convolution;
}

}  // namespace

void convolution(const Machine& machine, const Strided& input, const Strided& weight,
                 const ConvolutionGeometry& geometry, Epilogue epilogue) {
  const Convolution given = with_joined_rows({input, weight, geometry, epilogue});
  if (weight.sizes[0] == geometry.groups && weight.sizes[1] == 1 && weight.dtype == DType::F32)
    return by_channels(machine, given);
  (suits_winograd(machine, given) ? by_winograd : by_windows)(machine, given);
}

void by_windows(const Machine& machine, const Convolution& convolution) {
  const auto& [input, weight, geometry, epilogue] = convolution;
  const int64_t groups = geometry.groups;
  const int64_t positions = geometry.result[0] * geometry.result[1] * geometry.result[2];
  const WindowPacker packer(machine.kernels, input, window_of(weight), geometry);
  const int64_t rows = weight.sizes[0] / groups;
  const int64_t depth = weight.sizes[1] * packer.taps();
  const auto weights = [&](int64_t group) {
    return Matrix{weight.at(group * rows * depth), weight.dtype, depth, 1};
  };
  const auto pack = [&](int64_t group, Span part, Span columns, float* panel, int64_t /*stride*/) {
    const int64_t first = group * weight.sizes[1];
    machine.kernels.pack_windows(
        packer.describe({first + part.begin / packer.taps(), first + part.end / packer.taps()}, columns),
        panel);
  };
  // The rows of one image that the windows lie in. Weights that are larger than those are fetched instead.
  const auto source = [&](int64_t group, Span part, Span columns) -> Rows {
    const int64_t image = columns.begin / positions;
    const auto offset = [&](int64_t position, int64_t reach) {
      const Point at = point_at(position, geometry.result);
      int64_t sum = 0;
      for (int axis = 0; axis < 3; ++axis) {
        const int64_t last_tap = (weight.sizes[axis + 2] - 1) * geometry.dilation[axis];
        sum += input.strides[axis + 2] * std::clamp<int64_t>(at[axis] * geometry.stride[axis] -
                                                                 geometry.padding[axis] + reach * last_tap,
                                                             0, input.sizes[axis + 2] - 1);
      }
      return sum;
    };
    const int64_t first = offset(columns.begin - image * positions, 0);
    const int64_t last = offset(std::min(columns.end - image * positions, positions) - 1, 1);
    if (positions < rows || last - first > 4 * packer.taps() * columns.size()) return {};
    return {input.at(image * input.strides[0] +
                     (group * weight.sizes[1] + part.begin / packer.taps()) * input.strides[1] + first),
            input.dtype, input.strides[1], part.size() / packer.taps(), last + 1 - first};
  };
  // The images lie side by side in the columns, so that small ones fill the vectors too.
  const auto finish = [&](const Tile& tile) {
    for (int64_t image = tile.column_begin / positions; image * positions < tile.column_end; ++image) {
      const int64_t start = image * positions;
      const int64_t first = std::max(tile.column_begin, start);
      epilogue({tile.ahead ? nullptr : tile.data + (first - tile.column_begin), tile.stride, image,
                tile.batch * rows + tile.row_begin, tile.batch * rows + tile.row_end, first - start,
                std::min(tile.column_end - start, positions), tile.ahead});
    }
  };
  multiply_blocked(machine, {.batches = groups,
                             .rows = rows,
                             .columns = input.sizes[0] * positions,
                             .depth = depth,
                             .depth_unit = packer.taps(),
                             .is_pairs = false,
                             .a = weights,
                             .pack_b = pack,
                             .source_of_b = source,
                             .finish = finish});
}

}  // namespace firesteel::cpu
