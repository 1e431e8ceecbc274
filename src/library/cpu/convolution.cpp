// Convolution as weights[channels, depth] * windows[depth, positions]. The weights are read in
// place, and the windows are only ever laid out one panel at a time.
#include "library/cpu/special_convolutions.h"
#include "library/cpu/window_packer.h"

namespace firesteel::cpu {

void convolution(const Machine& machine, const Strided& input, const Strided& weight,
                 const ConvolutionGeometry& geometry, Epilogue epilogue) {
  const int64_t groups = geometry.groups;
  const int64_t positions = geometry.result[0] * geometry.result[1] * geometry.result[2];
  if (weight.sizes[0] == groups && weight.sizes[1] == 1 && weight.dtype == DType::F32)
    return depthwise(machine, input, weight, geometry, epilogue);
  if (try_winograd(machine, input, weight, geometry, epilogue)) return;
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
  // The images lie side by side in the columns, so that small ones fill the vectors too.
  const auto finish = [&](const Tile& tile) {
    for (int64_t image = tile.column_begin / positions; image * positions < tile.column_end; ++image) {
      const int64_t start = image * positions;
      const int64_t first = std::max(tile.column_begin, start);
      epilogue({tile.data + (first - tile.column_begin), tile.stride, image,
                tile.batch * rows + tile.row_begin, tile.batch * rows + tile.row_end, first - start,
                std::min(tile.column_end - start, positions)});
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
                             .source_of_b = [](int64_t, Span, Span) { return Rows{}; },
                             .finish = finish});
}

}  // namespace firesteel::cpu
