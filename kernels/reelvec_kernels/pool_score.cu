// Ragged frame vectors -> optional unit length -> mean -> unit length -> cosines to texts -> top-k.
//
// One warp pools one video in registers. All sums are fp32. The file includes nothing, so that
// NVRTC, nvcc and the CPU shim in kernels/tests compile the same text. No thread returns before
// a barrier or a shuffle that its neighbours reach.

namespace reelvec {

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

// Mirrored by `Problem` in launch.py. Arrays are contiguous and start on 16 bytes.
struct Problem {
    const void* frames;        // [frame_count, Width]
    const long long* offsets;  // [videos + 1]: video v has frames offsets[v] to offsets[v + 1]
    const float* texts;        // [text_count, Width], unit length
    float* pooled;             // [videos, Width], written by pool_videos
    float* scores;             // [videos, k], written by score_videos
    long long* rows;           // [videos, k], likewise
    long long frame_count;
    int videos;
    int text_count;
    int k;  // 1 to 32, and at most text_count
    int normalise_frames;
};

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Videos, and so warps, in a block. Their pooled vectors must fit in 48 KiB of shared memory.
template <int Width>
constexpr int kVideos = Width <= 1024 ? 8 : 4;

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

    __device__ void store(float* vector, int lane) const {
        constexpr int kOut = kSize == 1 ? 1 : 4;
        auto* packets = reinterpret_cast<Packet<float, kOut>*>(vector);
#pragma unroll
        for (int first = 0; first < kCount; first += kOut) {
            const int column = (first / kSize * kLanes + lane) * kSize + first % kSize;
            Packet<float, kOut> packet;
#pragma unroll
            for (int i = 0; i < kOut; ++i) packet.at[i] = at[first + i];
            if (column < Width) packets[column / kOut] = packet;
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
#pragma unroll
        for (int mask = kLanes / 2; mask > 0; mask /= 2)
            squares += __shfl_xor_sync(kAllLanes, squares, mask);
        scale(squares > 0 ? 1 / sqrtf(squares) : 1);
    }
};

// Adds `Frames` frames at a time, so that their loads are in flight together.
template <int Frames, typename Frame, int Width>
__device__ void add_frames(
    const Problem& p, long long& next, long long end, int lane, Share<Frame, Width>& sum) {
    for (; next + Frames <= end; next += Frames) {
        Share<Frame, Width> frames[Frames];
#pragma unroll
        for (int f = 0; f < Frames; ++f)
            frames[f].load(static_cast<const Frame*>(p.frames) + (next + f) * Width, lane);
#pragma unroll
        for (int f = 0; f < Frames; ++f) {
            if (p.normalise_frames) frames[f].to_unit_length();
#pragma unroll
            for (int i = 0; i < sum.kCount; ++i) sum.at[i] += frames[f].at[i];
        }
    }
}

// A video with no frames, or past the last one, pools to zero.
template <typename Frame, int Width>
__device__ Share<Frame, Width> pool(const Problem& p, int video, int lane) {
    long long next = 0, end = 0;
    if (video < p.videos) {  // offsets are clamped: checking them on the host would cost a sync
        next = p.offsets[video] > 0 ? p.offsets[video] : 0;
        end = p.offsets[video + 1] < p.frame_count ? p.offsets[video + 1] : p.frame_count;
    }
    const float share = end > next ? 1.0f / static_cast<float>(end - next) : 0;
    Share<Frame, Width> sum;
    constexpr bool kRoomy = Width <= 1024 && sum.kSize > 1;
    add_frames<kRoomy ? 4 : 1>(p, next, end, lane, sum);
    if constexpr (kRoomy) add_frames<1>(p, next, end, lane, sum);
    sum.scale(share);
    sum.to_unit_length();
    return sum;
}

// Leaves the warp's total of values[lane] in values[0], in 31 shuffles instead of 160. Every total
// is added in the same order, so equal texts get equal scores.
template <int Span = kLanes / 2>
__device__ void transpose_sum(float (&values)[kLanes], int lane) {
    const bool upper = lane & Span;
#pragma unroll
    for (int i = 0; i < Span; ++i) {
        const float kept = upper ? values[i + Span] : values[i];
        const float sent = upper ? values[i] : values[i + Span];
        values[i] = kept + __shfl_xor_sync(kAllLanes, sent, Span);
    }
    if constexpr (Span > 1) transpose_sum<Span / 2>(values, lane);
}

// Returns, in lane v * kTexts + t, the product of the block's video v and text `first` + t.
template <int Width>
__device__ float products(const Problem& p, const float* pooled, int first, int lane) {
    constexpr int kTexts = kLanes / kVideos<Width>, kSize = kPacket<float, Width>;
    using Floats = Packet<float, kSize>;
    float sums[kLanes] = {};
#pragma unroll 2
    for (int index = lane; index < Width / kSize; index += kLanes) {
        Floats texts[kTexts];
#pragma unroll
        for (int t = 0; t < kTexts; ++t) {
            const long long row = first + t < p.text_count ? first + t : 0;
            texts[t] = reinterpret_cast<const Floats*>(p.texts + row * Width)[index];
        }
#pragma unroll
        for (int v = 0; v < kVideos<Width>; ++v) {
            const Floats video = reinterpret_cast<const Floats*>(pooled + v * Width)[index];
#pragma unroll
            for (int t = 0; t < kTexts; ++t) {
#pragma unroll
                for (int i = 0; i < kSize; ++i) sums[v * kTexts + t] += video.at[i] * texts[t].at[i];
            }
        }
    }
    transpose_sum(sums, lane);
    return sums[0];
}

// One video's best texts so far: lane i holds the i-th best. Of equal scores the lower row wins.
struct Ranking {
    float score = 0;
    int row = -1;  // none yet

    // Each lane offers its `offer` for row `first` + lane.
    __device__ void merge(const Problem& p, float offer, int first, int lane) {
        offer = fmaxf(offer, __uint_as_float(0xff800000u));  // NaN ranks last, as -infinity
        const float last = __shfl_sync(kAllLanes, score, p.k - 1);
        const bool full = __shfl_sync(kAllLanes, row, p.k - 1) >= 0;
        const bool contends = first + lane < p.text_count && (!full || offer > last);
        for (unsigned left = __ballot_sync(kAllLanes, contends); left; left &= left - 1) {
            const int from = __ffs(left) - 1;
            const float entry = __shfl_sync(kAllLanes, offer, from);
            const int place = __popc(__ballot_sync(kAllLanes, row >= 0 && score >= entry));
            const float score_above = __shfl_up_sync(kAllLanes, score, 1);
            const int row_above = __shfl_up_sync(kAllLanes, row, 1);
            if (lane >= place) {
                score = lane == place ? entry : score_above;
                row = lane == place ? first + from : row_above;
            }
        }
    }
};

// Both kernels take ceil(videos / kVideos) blocks of 32 * kVideos threads.
template <typename Frame, int Width>
__global__ void __launch_bounds__(kLanes* kVideos<Width>, 1) pool_videos(const Problem p) {
    const int lane = threadIdx.x % kLanes;
    const int video = blockIdx.x * kVideos<Width> + threadIdx.x / kLanes;
    const auto unit = pool<Frame, Width>(p, video, lane);
    if (video < p.videos) unit.store(p.pooled + static_cast<long long>(video) * Width, lane);
}

// The warps split each tile of 32 texts, so that a block reads a text once for all its videos.
template <typename Frame, int Width>
__global__ void __launch_bounds__(kLanes* kVideos<Width>, 1) score_videos(const Problem p) {
    constexpr int kTexts = kLanes / kVideos<Width>;
    alignas(16) __shared__ float pooled[kVideos<Width> * Width];
    __shared__ float tile[kVideos<Width>][kLanes];
    const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
    const int video = blockIdx.x * kVideos<Width> + warp;

    pool<Frame, Width>(p, video, lane).store(pooled + warp * Width, lane);
    Ranking best;
    for (int first = 0; first < p.text_count; first += kLanes) {
        __syncthreads();  // `pooled` is written, and the last tile is read
        const float product = products<Width>(p, pooled, first + warp * kTexts, lane);
        tile[lane / kTexts][warp * kTexts + lane % kTexts] = product;
        __syncthreads();  // the tile is written
        best.merge(p, tile[warp][lane], first, lane);
    }
    if (video < p.videos && lane < p.k) {
        const long long place = static_cast<long long>(video) * p.k + lane;
        p.scores[place] = best.score;
        p.rows[place] = best.row;
    }
}

}  // namespace reelvec
