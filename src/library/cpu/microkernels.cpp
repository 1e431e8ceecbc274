#include "library/cpu/microkernels.h"

#include "library/cpu/kernels/packing.h"
#include "library/cpu/kernels/products.h"
#include "library/cpu/kernels/softmax.h"
#include "library/cpu/kernels/windows.h"
#include "library/cpu/kernels/winograd.h"

#ifndef FIRESTEEL_MICROKERNELS
#define FIRESTEEL_MICROKERNELS kBaselineMicrokernels
#endif

namespace firesteel::cpu {

const Microkernels FIRESTEEL_MICROKERNELS{
    kLanes,       kPanelVectors, multiply,       dot_rows,
    mix_rows,     copy,          transpose_rows, transpose_bits,
    interleave,   pack_windows,  weigh_windows,  {transform_filters, transform_windows, transform_results},
    softmax_step, normalize};

}  // namespace firesteel::cpu
