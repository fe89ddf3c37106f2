// The main loop of Hopper's GEMM: from a ring of packed weights and inputs to fp32 sums. sm90_wgmma.cu fills
// the ring and takes the sums out.
#pragma once

#include "common/decode.cuh"
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "gemm/parts.cuh"
#include "gemm/sizes.h"
#include "ptx/memory.cuh"
#include "ptx/wgmma.cuh"

namespace tcgen::cuda::hopper {

using ptx::Operand;

template <Operand kOperand_, Format kFormat_, int kTokens_, int kCtasPerSm_ = 1>
struct Config {
  static constexpr Operand kOperand = kOperand_;
  static constexpr Format kFormat = kFormat_;
  static constexpr int kTokens = kTokens_;

  static constexpr bool kFp8 = kOperand == Operand::kE4m3;
  static constexpr Dtype kDtype = kOperand == Operand::kBf16 ? Dtype::kBf16 : Dtype::kFp16;
  using Decoder = std::conditional_t<kFp8, Decoder8<kFormat>, Decoder16<kDtype, kFormat>>;
  using Sums = float[kTokens / 8][4];

  static constexpr int kBatchesPerTile = kFp8 ? 1 : 2;
  static constexpr int kStageBytes = kTokens * 128;
  static constexpr int kTileBytes = tile_bytes(kFormat);

  static constexpr int kCtasPerSm = kCtasPerSm_;
  static constexpr int kMaxConsumers = kCtasPerSm == 2 ? 2 : wgmma_max_warpgroups(kFp8, kTokens);
  static constexpr int kMaxThreads = 128 * (kMaxConsumers + 1);
  static constexpr int kEntryRegisters = 65536 / kCtasPerSm / kMaxThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kEntryRegisters * (kMaxConsumers + 1) - 32) / kMaxConsumers / 8 * 8;
  static constexpr int kProducerRegisters =
      kEntryRegisters * (kMaxConsumers + 1) - kConsumerRegisters * kMaxConsumers;
};

struct Params {
  CUtensorMap input, weights, output;
  Problem problem;
  const float* input_scales;
  TileOrder order;  // a row tile here is the `multicast` row tiles of one cluster
  Parts parts;
  int items;
  int box_bytes;  // of the inputs of a stage
  WgmmaSmem smem;
  int rows, ways, stages, split_k, multicast;
  bool tma_store, weights_ready;
};

// One lane's packed weights for a batch, on their way from shared memory to fragments.
template <class C, bool kFp8 = C::kFp8>
struct Batch;

struct Lane {
  uint32_t codes, scales;  // offsets in a tile
  uint32_t selectors[3];
};

template <class C>
struct Batch<C, false> {
  using Decoder = typename C::Decoder;
  static constexpr bool kNvfp4 = C::kFormat == Format::kNvfp4;
  uint2 words[2], scale_words;

  static __device__ __forceinline__ Lane lane(int first_row) {
    const int lane = threadIdx.x % 32;
    Lane result{uint32_t(chunk_offset(first_row + lane % 16, lane / 16)),
                uint32_t(scale_offset(first_row + lane / 4, 0))};
    Decoder::trade_selectors(result.selectors);
    return result;
  }

  __device__ __forceinline__ void load(uint32_t tile, const Lane& lane, int half) {
    const uint4 loaded = ptx::ldmatrix_x4(tile + (lane.codes ^ half * 2 * kChunkBytes));
    words[0] = {loaded.x, loaded.y}, words[1] = {loaded.z, loaded.w};
    scale_words = ptx::ld_shared_v2(tile + lane.scales + (kNvfp4 ? half * kSliceBytes : 0));
  }

  __device__ __forceinline__ void prepare(const Decoder&, const Lane& lane, int part) {
    if (part == 0)
      words[0] = Decoder::trade(words[0].x, words[0].y, lane.selectors),
      words[1] = Decoder::trade(words[1].x, words[1].y, lane.selectors);
  }

  __device__ __forceinline__ uint4 fragment(const Decoder& decoder, int half, int step) const {
    return Decoder::fragment(
        words[step / 2], step % 2,
        decoder.scales(scale_words, scale_selector(kNvfp4 ? step : 2 * half + step / 2)));
  }
};

template <class C>
struct Batch<C, true> {
  using Decoder = typename C::Decoder;
  uint4 low, high;
  uint2 scale_words;
  typename Decoder::Tables tables[2];

  static __device__ __forceinline__ Lane lane(int first_row) {
    const int row = first_row + threadIdx.x % 32 / 4, chunk = threadIdx.x % 4;
    return {uint32_t(chunk_offset(row, chunk)), uint32_t(chunk_scale_offset(C::kFormat, row, chunk))};
  }

  __device__ __forceinline__ void load(uint32_t tile, const Lane& lane, int) {
    low = ptx::ld_shared_v4(tile + lane.codes), high = ptx::ld_shared_v4(tile + lane.codes + 8 * kRowBytes);
    scale_words = ptx::ld_shared_v2(tile + lane.scales);
  }

  __device__ __forceinline__ void prepare(const Decoder& decoder, const Lane&, int part) {
    tables[part] = decoder.tables(scale_words, threadIdx.x % 4, part);
  }

  __device__ __forceinline__ uint4 fragment(const Decoder&, int, int step) const {
    return Decoder::fragment(low, high, tables, step);
  }
};

// One consumer warp's main loop. A wgmma with a register operand holds up its warp until it starts, so work
// placed after several of them would overlap only the last: each is followed by its own share of the
// decoding.
template <class C>
class Multiplier {
  using Decoder = typename C::Decoder;

 public:
  __device__ Multiplier(const Params& p, int first_rank, uint32_t smem, Ring ring, int warp, int way)
      : ring_(ring),
        skipped_stages_((p.ways - 1) * C::kBatchesPerTile),
        lane_(Batch<C>::lane(warp % 2 * 16)),
        descriptor_(ptx::wgmma_start(smem)),
        buffer_bytes_(weight_stage_bytes(C::kFormat, p.rows)) {
    const int lane = threadIdx.x % 32;
    buffers_ = smem + p.smem.weights + warp / 2 * C::kTileBytes;
    buffers_end_ = buffers_ + p.smem.weight_buffers * buffer_bytes_;
    // With several ways the ring holds a whole number of rounds, so a way keeps its own stages and buffers.
    ring_.advance(way * C::kBatchesPerTile);
    buffer_ = buffers_ += way * buffer_bytes_;
    buffer_bytes_ *= p.ways;
    releases_ = lane < p.multicast;
    peer_offset_ = ptx::mapa(smem, first_rank + (releases_ ? lane : 0)) - smem;
    // Else the compiler works these out again in every round.
    if constexpr (!C::kFp8)
      for (uint32_t& selector : lane_.selectors) selector = __shfl_sync(~0u, selector, lane);
    lane_.scales = __shfl_sync(~0u, lane_.scales, lane);
  }

  __device__ __forceinline__ void run(typename C::Sums& sums, const Decoder& decoder, int k_tiles) {
    Batch<C> batch;
    ring_.wait_full();
    batch.load(buffer_, lane_, 0);
    batch.prepare(decoder, lane_, 0), batch.prepare(decoder, lane_, 1);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if constexpr (C::kBatchesPerTile == 2) multiply<0>(sums, decoder, batch, k_tile > 0, true);
      multiply<C::kBatchesPerTile - 1>(sums, decoder, batch, C::kBatchesPerTile == 2 || k_tile > 0,
                                       k_tile + 1 < k_tiles);
    }
  }

  __device__ __forceinline__ void drain(typename C::Sums& sums) {
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
    release();
  }

 private:
  // Multiplies `batch` and replaces it by the next.
  template <int kHalf>
  __device__ __forceinline__ void multiply(typename C::Sums& sums, const Decoder& decoder, Batch<C>& batch,
                                           bool follows, bool more) {
    constexpr bool kEndsTile = kHalf == C::kBatchesPerTile - 1;
    const uint32_t input = descriptor_ + ring_.stage() * (C::kStageBytes >> 4);
    Batch<C> next;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint4 fragment = batch.fragment(decoder, kHalf, step);
      ptx::pin(fragment);
      ptx::wgmma_fence();
      ptx::wgmma<C::kOperand>(sums, fragment, ptx::wgmma_descriptor(input + 2 * step));
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (step == 1) {
        if (follows) release();
        in_use_ = ring_.empty_barrier();
        ring_.advance(kEndsTile ? 1 + skipped_stages_ : 1);
        if (kEndsTile && (buffer_ += buffer_bytes_) >= buffers_end_) buffer_ = buffers_;
        // After the last batch this loads and prepares stale bytes, which is cheaper than a branch.
        if (more) ring_.wait_full();
        next.load(buffer_, lane_, kEndsTile ? 0 : 1);
      }
      if (step >= 2) next.prepare(decoder, lane_, step - 2);
    }
    batch = next;
  }

  __device__ __forceinline__ void release() const {
    if (releases_) ptx::mbarrier_arrive_cluster(in_use_ + peer_offset_);
  }

  Ring ring_;
  int skipped_stages_;
  Lane lane_;
  uint32_t descriptor_;
  uint32_t buffer_bytes_, buffers_, buffers_end_, buffer_, peer_offset_, in_use_ = 0;
  bool releases_;
};

}  // namespace tcgen::cuda::hopper
