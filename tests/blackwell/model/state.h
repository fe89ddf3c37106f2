// What the model keeps in global memory. runtime.cpp clears it before a launch and inspects it after.
#pragma once

#include <cstdint>

namespace model {

inline constexpr int kLanes = 128;
inline constexpr int kColumns = 512;
inline constexpr int kUnitColumns = 32;  // the least allocation
inline constexpr int kQueueSlots = 256;
inline constexpr int kMaxCtas = 512;
inline constexpr int kTensorMaps = 16;
// Appended to a kernel's shared memory: one mbarrier per warp, for loads that signal another CTA.
inline constexpr int kSpareBarriers = 16;

// Who is kept waiting: the seed modulo kSlowParties.
enum Slow { kNobody, kTensorCore, kLoads, kReaders, kSlowParties };

enum Kind : uint32_t { kMma, kCopy, kCommit };

// An asynchronous instruction between its issue and its completion.
struct alignas(16) Operation {
  uint64_t a, b;  // matrix descriptors; a copy reads `a`
  uint64_t not_before;
  Kind kind;
  uint32_t ctas, parts;
  uint32_t target;  // a column, or a commit's mbarrier
  uint32_t instruction, a_scales, b_scales, block, accumulate, multicast;
};

struct Cta {
  unsigned long long cursor;  // (completed operations) << 32 | parts of the next one handed out
  uint32_t issued, finished_parts, issuer;
  uint32_t ctas, allocations, last_size, relinquished;
  uint32_t allocation_at[kColumns / kUnitColumns];  // 1 + the first column of the allocation, or 0
  uint32_t written_by[kColumns];                    // `issued` just after the last write was issued
  uint32_t unawaited[kColumns];                     // bit w: a load by warp w; bit 16 + w: a store
  Operation queue[kQueueSlots];
};

struct TensorMap {
  uint64_t words[16];
  uint32_t box_bytes;
  uint32_t counts_nibbles;  // an FP4 map, which an H100 has to take as a map of bytes
};

// The first fault, in host memory, where it outlives the trap that follows.
struct Report {
  char text[120];
  uint32_t cta, thread;
  uint64_t value;
};

struct Control {
  Cta* ctas;
  uint32_t* tensor_memory;  // [CTA][column][lane]
  Report* report;
  unsigned long long last_progress;
  uint32_t seed, failed, shared_bytes;
  TensorMap tensor_maps[kTensorMaps];
};

}  // namespace model
