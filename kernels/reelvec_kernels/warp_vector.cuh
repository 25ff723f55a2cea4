// One vector in the registers of one warp, as fp32.
//
// The kernels include nothing else, so that NVRTC, nvcc and the CPU shim in kernels/tests compile
// the same text. No thread returns before a barrier or a shuffle that its neighbours reach.
#pragma once

namespace reelvec {

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(BFloat value) { return __uint_as_float(unsigned{value.bits} << 16); }
__device__ inline float widen(Half value) {
#ifdef __CUDACC__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
#else
    return __builtin_bit_cast(_Float16, value.bits);
#endif
}

// Each rounds to the nearest value, and a tie to the even one.
__device__ inline void narrow(float value, float& out) { out = value; }
__device__ inline void narrow(float value, BFloat& out) {
    const unsigned bits = __float_as_uint(value);
    out.bits = value == value ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : 0x7fffu;
}
__device__ inline void narrow(float value, Half& out) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
#else
    out.bits = __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
#endif
}

// Returns the sum of the warp's values in every lane.
__device__ inline float warp_sum(float value) {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
    return value;
}

// What one lane loads at a time: 16 bytes, or one value if rows do not start on 16 bytes.
template <typename T, int Width>
constexpr int kPacket = Width * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;

template <typename T, int Size>
struct alignas(Size * sizeof(T)) Packet {
    T at[Size];
};

// A lane's share of one vector: packets lane, lane + 32, and so on. Zero past the vector's end.
template <typename Frame, int Width>
struct Share {
    static constexpr int kSize = kPacket<Frame, Width>;
    static constexpr int kSteps = (Width / kSize + kLanes - 1) / kLanes;
    static constexpr int kCount = kSteps * kSize;
    float at[kCount] = {};

    __device__ void load(const Frame* vector, int lane) {
        const auto* packets = reinterpret_cast<const Packet<Frame, kSize>*>(vector);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const int index = step * kLanes + lane;
            if (index < Width / kSize) {
                const Packet<Frame, kSize> packet = packets[index];
#pragma unroll
                for (int i = 0; i < kSize; ++i) at[step * kSize + i] = widen(packet.at[i]);
            }
        }
    }

    // Which column of the vector `at[i]` holds. It may lie past the end.
    __device__ static int column(int i, int lane) {
        return (i / kSize * kLanes + lane) * kSize + i % kSize;
    }

    // `Out` is `Frame` or float.
    template <typename Out>
    __device__ void store(Out* vector, int lane) const {
        constexpr int kOut = kSize == 1 ? 1 : 16 / sizeof(Out);
        auto* packets = reinterpret_cast<Packet<Out, kOut>*>(vector);
#pragma unroll
        for (int first = 0; first < kCount; first += kOut) {
            Packet<Out, kOut> packet;
#pragma unroll
            for (int i = 0; i < kOut; ++i) narrow(at[first + i], packet.at[i]);
            if (column(first, lane) < Width) packets[column(first, lane) / kOut] = packet;
        }
    }

    __device__ void scale(float factor) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) at[i] *= factor;
    }

    // A zero vector stays zero.
    __device__ void to_unit_length() {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) squares += at[i] * at[i];
        squares = warp_sum(squares);
        scale(squares > 0 ? 1 / sqrtf(squares) : 1);
    }
};

}  // namespace reelvec
