// The kernels, written once. An isa_*.cc file includes this inside a namespace of its own, after
// defining kLanes (floats in a vector), and kBlockRows and kBlockVectors (the block of a
// matmul that is summed in registers).
#include "kernels/cpu/vector-inl.h"

#include "kernels/cpu/tile-inl.h"

#include "kernels/cpu/scores-inl.h"

#include "kernels/cpu/backward-inl.h"
#include "kernels/cpu/forward-inl.h"
#include "kernels/cpu/matmul-inl.h"
#include "kernels/cpu/rowwise-inl.h"

#include "kernels/cpu/panel-inl.h"

#include "kernels/cpu/paged-inl.h"
#include "kernels/cpu/product-inl.h"

#include "kernels/cpu/delta_forward-inl.h"

#include "kernels/cpu/convolution-inl.h"
#include "kernels/cpu/delta_backward-inl.h"
#include "kernels/cpu/delta_decode-inl.h"

// `Narrow` is the lane for bfloat16 operands.
template <class Narrow>
constexpr Kernels kKernels = {
    Forward<Narrow>, Backward<Narrow>,   MultiplyBlockOfResult<Narrow>,
    RunRowwise<>,    decoding::kKernels, {deltas::RunRule, deltas::Convolve, deltas::Advance}};
