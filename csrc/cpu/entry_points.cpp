// Compiled once per instruction set, with VP_LANES and VP_KERNELS set by setup.py.
#include "channels.h"
#include "curves.h"
#include "dropout.h"
#include "groups.h"
#include "pooling.h"
#include "products_backward.h"
#include "recurrent.h"

const vp::Kernels vp::VP_KERNELS = {activation, curve, norm, softmax, affine, steps, cell_backward, max_pool,
                                    max_pool_backward, dropout, channels, products_backward, panels, convolution};
