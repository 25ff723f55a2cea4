// layer_norm(states + shift) in one pass over memory. One warp takes one row. All sums are fp32.

#include "warp_vector.cuh"

namespace reelvec {

// Mirrored by `Rows` in layer_norm.py. Arrays are contiguous, of one type, and start on 16 bytes.
struct Rows {
    const void* states;  // [count, Width]
    const void* shift;   // [Width]
    const void* weight;  // [Width]
    const void* bias;    // [Width]
    void* normed;        // [count, Width]
    long long count;
    float epsilon;
};

constexpr int kRowsPerBlock = 4;

// It takes ceil(count / kRowsPerBlock) blocks of 32 * kRowsPerBlock threads.
template <typename T, int Width>
__global__ void __launch_bounds__(kLanes* kRowsPerBlock, 1) shifted_layer_norm(const Rows rows) {
    const int lane = threadIdx.x % kLanes;
    const long long row = static_cast<long long>(blockIdx.x) * kRowsPerBlock + threadIdx.x / kLanes;
    if (row >= rows.count) return;  // the whole warp

    Share<T, Width> state, operand;
    state.load(static_cast<const T*>(rows.states) + row * Width, lane);
    operand.load(static_cast<const T*>(rows.shift), lane);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < state.kCount; ++i) {
        state.at[i] += operand.at[i];
        sum += state.at[i];
    }
    const float mean = warp_sum(sum) / Width;

    float squares = 0;
#pragma unroll
    for (int i = 0; i < state.kCount; ++i) {
        state.at[i] = state.column(i, lane) < Width ? state.at[i] - mean : 0;
        squares += state.at[i] * state.at[i];
    }
    state.scale(1 / sqrtf(warp_sum(squares) / Width + rows.epsilon));

    operand.load(static_cast<const T*>(rows.weight), lane);
#pragma unroll
    for (int i = 0; i < state.kCount; ++i) state.at[i] *= operand.at[i];
    operand.load(static_cast<const T*>(rows.bias), lane);
#pragma unroll
    for (int i = 0; i < state.kCount; ++i) state.at[i] += operand.at[i];
    state.store(static_cast<T*>(rows.normed) + row * Width, lane);
}

}  // namespace reelvec
