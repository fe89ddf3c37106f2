// Loads, stores and asynchronous copies that every card from sm_75 on has, or can stand in for.
// Shared-memory addresses are 32-bit offsets in the shared window.
#pragma once

#include <cstdint>

namespace tcgen::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps the compiler from moving the computation of a value down to its use.
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

// For data that is read once, so that it does not push reused data out of L1. Not `.nc`: ptxas may move
// such a load above griddepcontrol.wait.
__device__ __forceinline__ uint4 ld_global_streaming_v4(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ uint2 ld_global_streaming_v2(const void* address) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}

// Zeros unless `valid`.
__device__ __forceinline__ uint4 ld_global_v4(const void* address, bool valid) {
  uint4 v{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(int(valid)));
  return v;
}

__device__ __forceinline__ uint4 ld_shared_v4(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

// Zeros unless `valid`.
__device__ __forceinline__ uint4 ld_shared_v4(uint32_t address, bool valid) {
  uint4 v{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "r"(address), "r"(int(valid)));
  return v;
}

__device__ __forceinline__ uint2 ld_shared_v2(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address));
  return v;
}

__device__ __forceinline__ uint32_t ld_shared(uint32_t address) {
  uint32_t v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}

__device__ __forceinline__ void st_shared_v4(uint32_t address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

__device__ __forceinline__ void st_global_v4(void* address, const float (&v)[4]) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]),
               "f"(v[3]));
}

// Stores the first `count` of four 16-bit values; all at once if `wide` and `count` is positive.
__device__ __forceinline__ void st_global_up_to_4x16(void* address, uint2 values, int count, bool wide) {
  asm volatile(
      "{ .reg .pred w, p; .reg .b16 a, b, c, d; setp.ne.b32 w, %4, 0; mov.b32 {a, b}, %1; mov.b32 {c, d}, %2;"
      " setp.gt.and.s32 p, %3, 0, w; @p st.global.v2.b32 [%0], {%1, %2};"
      " setp.gt.and.s32 p, %3, 0, !w; @p st.global.b16 [%0], a;"
      " setp.gt.and.s32 p, %3, 1, !w; @p st.global.b16 [%0 + 2], b;"
      " setp.gt.and.s32 p, %3, 2, !w; @p st.global.b16 [%0 + 4], c;"
      " setp.gt.and.s32 p, %3, 3, !w; @p st.global.b16 [%0 + 6], d; }" ::"l"(address),
      "r"(values.x), "r"(values.y), "r"(count), "r"(int(wide)));
}

// Adds four bf16 or fp16 values to those in memory, if `valid`. From sm_90 on.
__device__ __forceinline__ void red_add_4x16(void* address, uint2 values, bool bf16, bool valid) {
  asm volatile(
      "{ .reg .pred v, p, q; setp.ne.b32 v, %4, 0; setp.ne.and.b32 p|q, %3, 0, v;"
      " @p red.global.add.noftz.v2.bf16x2 [%0], {%1, %2}; @q red.global.add.noftz.v2.f16x2 [%0], {%1, %2}; "
      "}" ::"l"(address),
      "r"(values.x), "r"(values.y), "r"(int(bf16)), "r"(int(valid)));
}

// Transposes an 8 x 8 matrix of 16-bit values held as an MMA fragment.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

__device__ __forceinline__ uint4 ldmatrix_x4(uint32_t row_address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row_address));
  return v;
}

__device__ __forceinline__ void stmatrix_x4_trans(uint32_t row_address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// Copies 16 bytes, or writes zeros unless `valid`. sm_75 does it synchronously.
__device__ __forceinline__ void cp_async_16(uint32_t destination, const void* source, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  const uint4 v = ld_global_v4(source, valid);
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(destination), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
#endif
}

__device__ __forceinline__ void cp_async_commit_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// For a count from 0 to 2 that is known only at run time.
__device__ __forceinline__ void cp_async_wait_pending(int pending) {
  cp_async_wait_group<2>();
  if (pending <= 1) cp_async_wait_group<1>();
  if (pending <= 0) cp_async_wait_group<0>();
}

// A hint, from sm_90 on. L2 is where all writes meet, so this is safe before griddepcontrol.wait even if
// the previous kernel is still writing these bytes.
__device__ __forceinline__ void prefetch_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace tcgen::ptx
