// Runs the kernels' own source through the shim, and compares it with float64.

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>

#include "cuda_shim.h"
#include "pool_score.cu"

using namespace reelvec;
using Vector = std::vector<double>;

namespace {

constexpr double kTolerance = 2e-6;

enum Twist { kPlain, kNormalised, kZeros, kTies, kNan };

// Each rounds `value` to what it can hold, without the kernel's own conversions.
void narrow(double& value, float& out) { value = out = static_cast<float>(value); }

void narrow(double& value, Half& out) {
    const auto half = static_cast<_Float16>(value);
    out.bits = std::bit_cast<unsigned short>(half), value = half;
}

void narrow(double& value, BFloat& out) {
    const unsigned bits = std::bit_cast<unsigned>(static_cast<float>(value)) & 0xffff0000u;
    out.bits = bits >> 16, value = std::bit_cast<float>(bits);
}

double dot(const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector unit(Vector vector) {
    const double length = std::sqrt(dot(vector, vector));
    for (double& value : vector) value /= length > 0 ? length : 1;
    return vector;
}

bool close(double got, double want) {
    return got == want || std::abs(got - want) <= kTolerance || (got != got && want != want);
}

template <typename Frame, int Width>
bool check(const char* name, std::vector<int> counts, int text_count, int k, Twist twist = kPlain) {
    std::mt19937 random(Width + text_count);
    const auto draw = [&] {
        Vector vector(Width);
        for (double& value : vector) value = std::normal_distribution<>(0, 3)(random);
        return vector;
    };

    std::vector<Frame> frames;
    std::vector<long long> offsets{0};
    std::vector<Vector> means;
    for (const int count : counts) {
        Vector sum(Width);
        for (int f = 0; f < count; ++f) {
            Vector frame = twist == kZeros && f % 2 == 0 ? Vector(Width) : draw();
            if (twist == kNan && means.size() == 1) frame[0] = NAN;
            for (double& value : frame) narrow(value, frames.emplace_back());
            if (twist == kNormalised || twist == kZeros) frame = unit(frame);
            for (int i = 0; i < Width; ++i) sum[i] += frame[i] / count;
        }
        means.push_back(unit(sum));
        offsets.push_back(offsets.back() + count);
    }
    std::vector<Vector> texts;
    std::vector<float> flat_texts;
    for (int t = 0; t < text_count; ++t) {
        texts.push_back(twist == kTies && t >= 3 ? texts[t % 3] : unit(draw()));
        for (double& value : texts.back()) narrow(value, flat_texts.emplace_back());
    }

    // Like the launcher, ask for no more than there are. Outputs start poisoned.
    const int videos = counts.size(), kept = std::min(k, text_count);
    std::vector<float> pooled(videos * Width, 99), scores(videos * kept, 99);
    std::vector<long long> rows(videos * kept, -99);
    const Problem problem{
        frames.data(), offsets.data(), flat_texts.data(), pooled.data(), scores.data(), rows.data(),
        offsets.back(), videos, text_count, kept, twist == kNormalised || twist == kZeros};
    const int blocks = (videos + kVideos<Width> - 1) / kVideos<Width>;
    shim::launch(pool_videos<Frame, Width>, blocks, kLanes * kVideos<Width>, problem);
    shim::launch(score_videos<Frame, Width>, blocks, kLanes * kVideos<Width>, problem);

    int misses = 0;
    for (int v = 0; v < videos; ++v) {
        for (int i = 0; i < Width; ++i) misses += !close(pooled[v * Width + i], means[v][i]);
        Vector want;
        for (const Vector& text : texts) want.push_back(std::fmax(dot(means[v], text), -INFINITY));
        std::vector<int> order(text_count);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&](int a, int b) { return want[a] > want[b]; });
        for (int place = 0; place < kept; ++place) {
            misses += rows[v * kept + place] != order[place];
            misses += !close(scores[v * kept + place], want[order[place]]);
        }
    }
    std::printf("%s: %d misses\n", name, misses);
    return misses == 0;
}

}  // namespace

int main() {
    const bool passed[] = {
        check<Half, 768>("fp16, two blocks", {16, 1, 3, 4, 5, 9, 2, 8, 7}, 101, 5),
        check<BFloat, 512>("bf16, unit frames", {6, 1, 13}, 40, 32, kNormalised),
        check<float, 64>("empty videos", {0, 3, 0, 0, 2, 0}, 35, 3),
        check<float, 64>("zero vectors", {1, 2, 7}, 9, 4, kZeros),
        check<Half, 768>("ties", {2, 5}, 70, 30, kTies),
        check<float, 64>("NaN stays in its video", {2, 5, 3}, 33, 2, kNan),
        check<Half, 515>("odd width", {3, 6}, 51, 5, kNormalised),
        check<Half, 20>("16-byte texts, smaller frame loads", {3, 6}, 7, 5),
        check<float, 1>("one column", {3, 6}, 2, 1),
        check<BFloat, 1152>("four videos a block", {2, 5, 1, 1, 3}, 37, 5),
        check<float, 64>("k above the text count", {4, 4}, 3, 10),
    };
    return std::ranges::count(passed, false);
}
