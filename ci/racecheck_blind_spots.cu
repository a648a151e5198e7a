// The two orderings on which the Hopper GEMM relies and which racecheck does not follow, each beside a control.
//
//   nvcc -lineinfo -arch=sm_90 ci/racecheck_blind_spots.cu -o spots && compute-sanitizer --tool racecheck ./spots
//
// PTX's memory model orders every access here, yet the two kernels whose names end in `_reported` are reported.

#include <cstdio>

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

__device__ void wait(unsigned barrier, int phase) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier), "r"(phase));
}

__device__ void arrive(unsigned barrier) { PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier)); }

// A warp hands values to a warpgroup. In Gluon one thread arrives for all, after a barrier with the others.
template <bool ALL_ARRIVE>
__device__ void hand_over(int* out) {
  __shared__ volatile int slot;
  __shared__ long long barriers[2];
  unsigned full = __cvta_generic_to_shared(barriers), empty = full + 8, thread = threadIdx.x;
  if (thread == 0) {
    PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full), "r"(ALL_ARRIVE ? 32 : 1));
    PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty), "r"(ALL_ARRIVE ? 128 : 1));
  }
  __syncthreads();
  for (int lap = 0; lap < 8; lap++) {
    if (thread < 128) {
      wait(full, lap & 1);
      out[thread] += slot;
      PTX("bar.sync 2, 128;" ::);
      if (ALL_ARRIVE || thread == 0) arrive(empty);
    } else if (thread < 160) {
      wait(empty, ~lap & 1);
      if (thread == 159) slot = lap;
      __syncwarp();
      if (ALL_ARRIVE || thread == 128) arrive(full);
    }
  }
  __syncthreads();
}

// As Triton gives warps their roles: a write, a barrier of all threads, a read. A role may have barriers of its own.
template <bool OWN_BARRIERS>
__device__ void give_roles(int* out) {
  __shared__ volatile int role;
  for (int lap = 0; lap < 2; lap++) {
    if (threadIdx.x == 0) role = lap;
    PTX("barrier.sync 1;" ::);
    out[threadIdx.x] = role;
    PTX("barrier.sync 1;" ::);
    for (int step = 0; OWN_BARRIERS && step < 9; step++) {
      if (threadIdx.x < 128) PTX("bar.sync 0, 128;" ::);
      else if (threadIdx.x < 256) PTX("bar.sync 2, 128;" ::);
    }
    PTX("barrier.sync 1;" ::);
  }
}

__global__ void hand_over_clean(int* out) { hand_over<true>(out + blockIdx.x * blockDim.x); }
__global__ void hand_over_reported(int* out) { hand_over<false>(out + blockIdx.x * blockDim.x); }
__global__ void roles_clean(int* out) { give_roles<false>(out + blockIdx.x * blockDim.x); }
__global__ void roles_reported(int* out) { give_roles<true>(out + blockIdx.x * blockDim.x); }

#define RUN(kernel)                 \
  printf("%s\n", #kernel);          \
  fflush(stdout);                   \
  kernel<<<programs, threads>>>(out); \
  if (cudaDeviceSynchronize()) return 1

int main() {
  const int programs = 64, threads = 384;
  int* out;
  cudaMalloc(&out, programs * threads * sizeof(int));
  RUN(hand_over_clean);
  RUN(hand_over_reported);
  RUN(roles_clean);
  RUN(roles_reported);
}
