// Compiled once per instruction set, with VP_LANES and VP_KERNELS set by setup.py.
#include "channels.h"
#include "dropout.h"
#include "products_backward.h"
#include "recurrent.h"

const vp::Kernels vp::VP_KERNELS = {activation, affine, steps, lstm_backward, max_pool, dropout, channels,
                                    products_backward, panels, convolution};
