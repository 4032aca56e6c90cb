// Compiled once per instruction set, with VP_LANES and VP_KERNELS set by setup.py.
#include "affine_backward.h"
#include "recurrent.h"

const vp::Kernels vp::VP_KERNELS = {activation, affine, steps, max_pool, affine_backward};
