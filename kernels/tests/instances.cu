// The kernels at common, odd and extreme widths, so that nvcc reports any that would spill.

#include "pool_score.cu"

namespace reelvec {

#define KERNELS(Frame, Width)                                     \
    template __global__ void pool_videos<Frame, Width>(Problem); \
    template __global__ void score_videos<Frame, Width>(Problem);
#define WIDTH(Width) KERNELS(Half, Width) KERNELS(BFloat, Width) KERNELS(float, Width)

WIDTH(512)
WIDTH(515)
WIDTH(768)
WIDTH(1024)
WIDTH(1152)
WIDTH(2048)

}  // namespace reelvec
