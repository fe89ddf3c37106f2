// The main loop of Hopper's GEMM: from a ring of packed weights and inputs to fp32 sums. sm90_wgmma.cu fills
// the ring, and wgmma_store.cuh takes the sums out.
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
  static constexpr int kTokens = kTokens_;  // the most

  static constexpr bool kFp8 = kOperand == Operand::kE4m3;
  static constexpr Dtype kDtype = kOperand == Operand::kBf16 ? Dtype::kBf16 : Dtype::kFp16;
  using Decoder = std::conditional_t<kFp8, Decoder8<kFormat>, Decoder16<kDtype, kFormat>>;
  using Sums = float[kTokens / 8][4];

  static constexpr int kBatchesPerTile = kFp8 ? 1 : 2;
  static constexpr int kStagesPerTile = wgmma_stages_per_tile(kFp8, kTokens);
  static constexpr int kBatchesPerStage = kBatchesPerTile / kStagesPerTile;
  static constexpr int kTileBytes = tile_bytes(kFormat);

  static constexpr int kCtasPerSm = kCtasPerSm_;
  static constexpr int kMaxConsumers = kCtasPerSm == 2 ? 2 : wgmma_max_warpgroups(kFp8, kTokens);
  static constexpr int kMaxThreads = 128 * (kMaxConsumers + 1);
  static constexpr int kEntryRegisters = 65536 / kCtasPerSm / kMaxThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kEntryRegisters * (kMaxConsumers + 1) - 32) / kMaxConsumers / 8 * 8;
  static constexpr int kProducerRegisters =
      kEntryRegisters * (kMaxConsumers + 1) - kConsumerRegisters * kMaxConsumers;

  // The widths of wgmma that the main loop is compiled for: all that no smaller kernel serves and, for a tile
  // that its tokens do not fill, a few more. Each costs four registers, as ptxas never shares the operand
  // that is in use across a loop's end.
  static constexpr bool has_width(int width) {
    return width > kTokens - kWgmmaTokenClass || (width % kWgmmaTokenClass == 0 && kMaxConsumers == 2);
  }
};

struct Params {
  CUtensorMap input, weights, output;
  Problem problem;
  const float* input_scales;
  TileOrder order;  // a row tile here is the `multicast` row tiles of one cluster
  Parts parts;
  int items;
  int head_start;        // buffers of weights that are requested at once
  uint32_t pace_clocks;  // between the next ones
  int box_bytes;         // of the inputs of a batch
  WgmmaSmem smem;
  Divisor tokens, split_k, cut_tiles;
  int rows, ways, stages, multicast;
  bool tma_store, weights_ready, releases_early;
};

// One lane's packed weights for a batch, on their way from shared memory to fragments. `Ahead` is the part of
// the next batch that is fetched while this one is in use.
template <class C, bool kFp8 = C::kFp8>
struct Batch;

struct Lane {
  uint32_t codes, scales;  // offsets in a tile
  uint32_t selectors[4];   // three for the trade, and one for this lane's block
};

template <class C>
struct Batch<C, false> {
  using Decoder = typename C::Decoder;
  static constexpr bool kNvfp4 = C::kFormat == Format::kNvfp4;
  using Ahead = Batch;
  uint2 words[2], scale_words;
  uint32_t scales;      // of one block: the four lanes that share two rows take one each
  uint32_t due_scales;  // of the next step

  static __device__ __forceinline__ Lane lane(int first_row) {
    const int lane = threadIdx.x % 32;
    Lane result{uint32_t(chunk_offset(first_row + lane % 16, lane / 16)),
                uint32_t(scale_offset(first_row + lane / 4, 0))};
    Decoder::trade_selectors(result.selectors);
    result.selectors[3] = scale_selector(lane % 4);
    return result;
  }

  __device__ __forceinline__ void load(uint32_t tile, const Lane& lane, int half) {
    const uint4 loaded = ptx::ldmatrix_x4(tile + (lane.codes ^ half * 2 * kChunkBytes));
    words[0] = {loaded.x, loaded.y}, words[1] = {loaded.z, loaded.w};
    scale_words = ptx::ld_shared_v2(tile + lane.scales + (kNvfp4 ? half * kSliceBytes : 0));
  }

  __device__ __forceinline__ void prepare(const Decoder& decoder, const Lane& lane) {
    for (uint2& pair : words) pair = Decoder::trade(pair.x, pair.y, lane.selectors);
    scales = decoder.scales(scale_words, lane.selectors[3]);
  }

  __device__ __forceinline__ void take(const Ahead& next, const Decoder&, uint32_t, const Lane&, int half) {
    *this = next;
    due_scales = scales_of(half, 0);
  }

  __device__ __forceinline__ uint32_t scales_of(int half, int step) const {
    return __shfl_sync(~0u, scales, kNvfp4 ? step : 2 * half + step / 2, 4);
  }

  __device__ __forceinline__ uint4 fragment(int half, int step) {
    const uint4 result = Decoder::fragment(words[step / 2], step % 2, due_scales);
    if (step < 3 && (kNvfp4 || step == 1)) due_scales = scales_of(half, step + 1);
    return result;
  }
};

template <class C>
struct Batch<C, true> {
  using Decoder = typename C::Decoder;
  uint4 low, high;
  typename Decoder::Tables tables[2];

  // Codes and tables would take too many registers beside those in use.
  struct Ahead {
    uint2 scale_words;

    __device__ __forceinline__ void load(uint32_t tile, const Lane& lane, int) {
      scale_words = ptx::ld_shared_v2(tile + lane.scales);
    }
    __device__ __forceinline__ void prepare(const Decoder&, const Lane&) {}
  };

  static __device__ __forceinline__ Lane lane(int first_row) {
    const int row = first_row + threadIdx.x % 32 / 4, chunk = threadIdx.x % 4;
    return {uint32_t(chunk_offset(row, chunk)), uint32_t(chunk_scale_offset(C::kFormat, row, chunk))};
  }

  __device__ __forceinline__ void take(const Ahead& next, const Decoder& decoder, uint32_t tile,
                                       const Lane& lane, int) {
    low = ptx::ld_shared_v4(tile + lane.codes), high = ptx::ld_shared_v4(tile + lane.codes + 8 * kRowBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tables[half] = decoder.tables(next.scale_words, threadIdx.x % 4, half);
  }

  __device__ __forceinline__ uint4 fragment(int, int step) const {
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
        skipped_stages_((p.ways - 1) * C::kStagesPerTile),
        lane_(Batch<C>::lane((p.problem.gate ? warp / 2 : warp) % 2 * 16)),
        descriptor_(ptx::wgmma_start(smem)),
        batch_step_(p.tokens * 128 / 16),
        buffer_bytes_(weight_stage_bytes(C::kFormat, p.rows)) {
    const int lane = threadIdx.x % 32;
    // A gated buffer holds the gate's tiles and then the up half's.
    const int tile = p.problem.gate ? warp % 2 * (p.rows / 64) + warp / 4 : warp / 2;
    buffers_ = smem + p.smem.weights + tile * C::kTileBytes;
    buffers_end_ = buffers_ + p.smem.weight_buffers * buffer_bytes_;
    // With several ways the ring holds a whole number of rounds, so a way keeps its own stages and buffers.
    ring_.advance(way * C::kStagesPerTile);
    buffer_ = buffers_ + way * buffer_bytes_;
    if constexpr (C::kStagesPerTile == 2) buffers_ = buffer_, buffer_bytes_ *= p.ways;
    releases_ = lane < p.multicast;
    peer_offset_ = ptx::mapa(smem, first_rank + (releases_ ? lane : 0)) - smem;
    // Else the compiler works these out again in every round.
    if constexpr (!C::kFp8)
      for (uint32_t& selector : lane_.selectors) selector = __shfl_sync(~0u, selector, lane);
    lane_.scales = __shfl_sync(~0u, lane_.scales, lane);
  }

  __device__ __forceinline__ void run(typename C::Sums& sums, const Decoder& decoder, int k_tiles,
                                      int tokens) {
    Batch<C> batch;
    typename Batch<C>::Ahead first;
    ring_.wait_full();
    first.load(buffer_, lane_, 0);
    first.prepare(decoder, lane_);
    batch.take(first, decoder, buffer_, lane_, 0);
    run_narrowest<kWgmmaMinTokens>(sums, decoder, batch, k_tiles, tokens);
    release();
  }

 private:
  template <int kWidth>
  __device__ __forceinline__ void run_narrowest(typename C::Sums& all_sums, const Decoder& decoder,
                                                Batch<C>& batch, int k_tiles, int tokens) {
    if constexpr (C::has_width(kWidth)) {
      if (kWidth == C::kTokens || tokens <= kWidth) {
        auto& sums = reinterpret_cast<float (&)[kWidth / 8][4]>(all_sums);
#pragma unroll 1
        for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
          if constexpr (C::kBatchesPerTile == 2) multiply<0>(sums, decoder, batch, k_tile > 0, true);
          multiply<C::kBatchesPerTile - 1>(sums, decoder, batch, C::kBatchesPerTile == 2 || k_tile > 0,
                                           k_tile + 1 < k_tiles);
        }
        ptx::wgmma_wait_group<0>();
        return ptx::pin(sums);
      }
    }
    if constexpr (kWidth < C::kTokens)
      run_narrowest<kWidth + kWgmmaTokenStep>(all_sums, decoder, batch, k_tiles, tokens);
  }

  // Multiplies `batch` and replaces it by the next.
  template <int kHalf, int kBlocks>
  __device__ __forceinline__ void multiply(float (&sums)[kBlocks][4], const Decoder& decoder, Batch<C>& batch,
                                           bool follows, bool more) {
    constexpr int kInStage = kHalf % C::kBatchesPerStage;
    constexpr bool kEndsTile = kHalf == C::kBatchesPerTile - 1,
                   kEndsStage = kInStage == C::kBatchesPerStage - 1;
    const uint32_t input = descriptor_ + (ring_.stage() * C::kBatchesPerStage + kInStage) * batch_step_;
    typename Batch<C>::Ahead next;
    // Narrow 16-bit wgmmas hold nobody up for long, and gain 2% from sharing a fence and a wait (H100).
    constexpr int kAtOnce = !C::kFp8 && C::kTokens <= 64 ? 2 : 1;
#pragma unroll
    for (int first = 0; first < 4; first += kAtOnce) {
      const int last = first + kAtOnce - 1;
      uint4 fragments[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) ptx::pin(fragments[i] = batch.fragment(kHalf, first + i));
      if (last == 3)
        next.prepare(decoder, lane_), batch.take(next, decoder, buffer_, lane_, kEndsTile ? 0 : 1);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        ptx::wgmma<C::kOperand>(sums, fragments[i], ptx::wgmma_descriptor(input + 2 * (first + i)));
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (last == 1) {
        if (kInStage == 0 && follows) release();
        if (kEndsStage) advance<kEndsTile>();
        // After the last batch this loads and prepares stale bytes, which is cheaper than a branch.
        if (kEndsStage && more) ring_.wait_full();
        next.load(buffer_, lane_, kEndsTile ? 0 : 1);
      }
    }
  }

  template <bool kEndsTile>
  __device__ __forceinline__ void advance() {
    in_use_ = ring_.empty_barrier();
    ring_.advance(kEndsTile ? 1 + skipped_stages_ : 1);
    if constexpr (C::kStagesPerTile == 1) {
      buffer_ = buffers_ + ring_.stage() * buffer_bytes_;
    } else if (kEndsTile && (buffer_ += buffer_bytes_) >= buffers_end_) {
      buffer_ = buffers_;
    }
  }

  __device__ __forceinline__ void release() const {
    if (releases_) ptx::mbarrier_arrive_cluster(in_use_ + peer_offset_);
  }

  Ring ring_;
  int skipped_stages_;
  Lane lane_;
  uint32_t descriptor_, batch_step_;
  uint32_t buffer_bytes_, buffers_, buffers_end_, buffer_, peer_offset_, in_use_ = 0;
  bool releases_;
};

}  // namespace tcgen::cuda::hopper
