// The ways to compute a convolution.
#pragma once

#include "library/cpu/contractions.h"

namespace firesteel::cpu {

struct Convolution {
  Strided input;
  Strided weight;
  ConvolutionGeometry geometry;
  Epilogue epilogue;
};

/// As one product of the weights and the windows.
void by_windows(const Machine& machine, const Convolution& convolution);

/// Each channel is convolved by itself, with float32 weights.
void by_channels(const Machine& machine, const Convolution& convolution);

/// For 3x3 windows at a stride of one, where the transforms cost less than they save.
bool suits_winograd(const Machine& machine, const Convolution& convolution);
void by_winograd(const Machine& machine, const Convolution& convolution);

}  // namespace firesteel::cpu
