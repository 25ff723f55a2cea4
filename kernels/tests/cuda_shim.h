// Enough of CUDA to run a kernel's source on the CPU: a thread for each thread, blocks in turn.
//
// It checks arithmetic, indexing and barriers. It says nothing of speed, launch limits or races
// between blocks, and its shuffles are barriers, which would hide a missing __syncwarp.
#pragma once

#include <barrier>
#include <bit>
#include <cmath>
#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

namespace shim {

struct Index { int x; };

struct Warp {
    std::barrier<> barrier{32};
    unsigned words[2][32];  // used in turn, so that one barrier serves each exchange
};

inline thread_local std::barrier<>* block;
inline thread_local Warp* warp;
inline thread_local int lane, turn;

// Returns the word that each lane of the warp gave.
inline const unsigned* exchange(unsigned word) {
    turn ^= 1;
    warp->words[turn][lane] = word;
    warp->barrier.arrive_and_wait();
    return warp->words[turn];
}

}  // namespace shim

inline thread_local shim::Index threadIdx, blockIdx;

inline void __syncthreads() { shim::block->arrive_and_wait(); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }

template <typename T>
T __shfl_sync(unsigned, T value, int from) {
    return std::bit_cast<T>(shim::exchange(std::bit_cast<unsigned>(value))[from % 32]);
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
    return __shfl_sync(lanes, value, shim::lane ^ mask);
}

template <typename T>
T __shfl_up_sync(unsigned lanes, T value, int delta) {
    return __shfl_sync(lanes, value, shim::lane >= delta ? shim::lane - delta : shim::lane);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned* votes = shim::exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
    return bits;
}

namespace shim {

template <typename Argument>
void launch(void (*kernel)(Argument), int blocks, int threads, const Argument& argument) {
    std::barrier<> barrier(threads);
    std::deque<Warp> warps(threads / 32);
    std::vector<std::jthread> running;
    for (int thread = 0; thread < threads; ++thread) {
        running.emplace_back([&, thread] {
            block = &barrier, warp = &warps[thread / 32], lane = thread % 32, threadIdx.x = thread;
            for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
                kernel(argument);
                barrier.arrive_and_wait();  // the next block takes over the shared memory
            }
        });
    }
}

}  // namespace shim
