// Hopper's GEMM, for 16-bit and for E4M3 input.
//
// Decoded weights are wgmma's register operand (64 rows per warpgroup) and tokens its shared-memory operand,
// so a weight is decoded once for up to 256 tokens and the tile can be as narrow as 16 tokens.
//
// Roles: one to three consumer warpgroups, then a producer warpgroup of which one thread works.
// A ring stage holds 128 bytes of each token: one batch of four wgmmas. A consumer decodes the next batch
// while the last one runs. A k tile of weights arrives with its first stage (of two, for 16-bit input).
//   full   the producer's expect_tx, then the bytes of all copies
//   empty  every consumer warp of each CTA that shares the input
//
// A cluster is `split_k` x `multicast` CTAs. Those with one K range take neighbouring row tiles and each load
// half of the tokens for both. Those with one row tile add up their fp32 sums, in a fixed order, through
// distributed shared memory. A CTA that owns whole sums is persistent and stores them by TMA.
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/ring.cuh"
#include "common/tensor_map.cuh"
#include "gemm/kernels.h"
#include "gemm/sizes.h"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tcgen::cuda {
namespace {

using ptx::Operand;

template <Operand kOperand_, Format kFormat_, int kTokens_>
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

  static constexpr bool kSmall = kTokens <= kWgmmaSmallTokens;
  static constexpr int kCtasPerSm = kSmall ? 2 : 1;
  static constexpr int kMaxConsumers = wgmma_max_rows(kFp8, kTokens) / 64;
  static constexpr int kMaxThreads = 128 * (kMaxConsumers + 1);
  static constexpr int kEntryRegisters = 65536 / kCtasPerSm / kMaxThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kEntryRegisters * (kMaxConsumers + 1) - 32) / kMaxConsumers / 8 * 8;
  static constexpr int kProducerRegisters =
      kEntryRegisters * (kMaxConsumers + 1) - kConsumerRegisters * kMaxConsumers;
};

struct Params {
  CUtensorMap input, output;
  Problem problem;
  const float* input_scales;
  TileOrder order;  // a row tile here is the `multicast` row tiles of one cluster
  WgmmaSmem smem;
  int rows, stages, split_k, multicast;
  bool tma_store;
  int knob;
};

// The weights that a CTA asks L2 for while the previous kernel runs. All CTAs together must leave room in L2
// for what that kernel still reads.
constexpr int kPrefetchBytes = 96 * 1024;

struct Work {
  int first_row;
  Range tokens;
  int expert;
};

// A CTA's place in its cluster, and the tiles that it walks.
struct Walk {
  int pair_rank, k_part;
  Range k_tiles;
  unsigned tile, clusters;

  __device__ explicit Walk(const Params& p) {
    const unsigned rank = ptx::cluster_ctarank();
    pair_rank = rank & (p.multicast - 1);
    k_part = rank >> (p.multicast - 1);
    k_tiles = share(p.problem.weights.k_tiles, k_part, p.split_k);
    tile = __clusterIdx().x;
    clusters = __clusterGridDimInClusters().x;
  }

  __device__ Work work(const Params& p, int tile_tokens) const {
    const TileIndex index = p.order[tile];
    const auto [tokens, expert] = find_token_tile(p.problem, index.token, tile_tokens);
    return {(index.row * p.multicast + pair_rank) * p.rows, tokens, expert};
  }

  __device__ bool next(const Params& p) { return (tile += clusters) < p.order.count(); }
};

template <class C>
__device__ __forceinline__ void produce(const Params& p, Walk walk, Work work, uint32_t smem, Ring ring) {
  const Weights& weights = p.problem.weights;
  const int groups = p.rows / kGroupRows;
  const auto weight_tile = [&](int group, int k_tile) {
    return group_tiles(weights, work.expert, work.first_row / kGroupRows + group, C::kTileBytes) +
           int64_t(k_tile) * C::kTileBytes;
  };
  if (!p.problem.offsets && work.tokens.begin == 0) {
    const int budget = p.knob >> 2 ? (p.knob >> 2) * 1024 : kPrefetchBytes;
    const int k_tiles = min(walk.k_tiles.size(), budget / C::kTileBytes / groups);
    for (int group = 0; group < groups && k_tiles; ++group) {
      ptx::prefetch_l2(weight_tile(group, walk.k_tiles.begin), k_tiles * C::kTileBytes);
    }
    const int rows = min(p.rows, weights.groups() * kGroupRows - work.first_row);
    if (rows > 0) ptx::prefetch_l2(weights.rows + work.first_row, rows * sizeof(RowInfo));
  }
  ptx::prefetch_tensormap(&p.input);
  ptx::griddepcontrol_wait();
  if (!(p.knob & 1)) ptx::griddepcontrol_launch_dependents();

  for (int buffer = 0;; work = walk.work(p, C::kTokens)) {
    for (int k_tile = walk.k_tiles.begin; k_tile < walk.k_tiles.end; ++k_tile) {
#pragma unroll
      for (int batch = 0; batch < C::kBatchesPerTile; ++batch) {
        ring.wait_empty();
        const uint32_t full = ring.full_barrier(), stage = smem + ring.stage() * C::kStageBytes;
        ptx::mbarrier_arrive_expect_tx(full, C::kStageBytes + (batch == 0 ? groups * C::kTileBytes : 0));
        const int k = k_tile * kTileK + batch * 64;
        if (p.multicast == 1) {
          ptx::tma_load_2d(stage, &p.input, k, work.tokens.begin, full);
        } else {
          const int first = walk.pair_rank * C::kTokens / 2;
          ptx::tma_load_2d_multicast(stage + first * 128, &p.input, k, work.tokens.begin + first, full,
                                     3 << 2 * walk.k_part);
        }
        if (batch == 0) {
#pragma unroll 2
          for (int group = 0; group < groups; ++group) {
            ptx::cp_async_bulk(smem + p.smem.weights + (buffer * groups + group) * C::kTileBytes,
                               weight_tile(group, k_tile), C::kTileBytes, full);
          }
          if (++buffer == p.smem.weight_buffers) buffer = 0;
        }
        ring.advance();
      }
    }
    if (!walk.next(p)) return;
  }
}

// One consumer warp's main loop.
template <class C>
class Multiplier {
 public:
  __device__ Multiplier(const Params& p, const Walk& walk, uint32_t smem, Ring ring, int warp)
      : ring_(ring), smem_(smem), buffer_bytes_(weight_stage_bytes(C::kFormat, p.rows)) {
    const int lane = threadIdx.x % 32, strip = warp % 2 * 16;
    buffer_ = buffers_ = smem + p.smem.weights + warp / 2 * C::kTileBytes;
    buffers_end_ = buffers_ + p.smem.weight_buffers * buffer_bytes_;
    codes_ = C::kFp8 ? chunk_offset(strip + lane / 4, lane % 4) : chunk_offset(strip + lane % 16, lane / 16);
    scales_ = chunk_scale_offset(C::kFormat, strip + lane / 4, C::kFp8 ? lane % 4 : 0);
    releases_ = lane < p.multicast;
    peer_offset_ = ptx::mapa(smem, walk.k_part * p.multicast + (releases_ ? lane : 0)) - smem;
  }

  __device__ __forceinline__ void run(typename C::Sums& sums, const typename C::Decoder& decoder,
                                      int k_tiles) {
    // Two sets of fragments, since a wgmma reads its registers until it retires.
    const int batches = k_tiles * C::kBatchesPerTile;
#pragma unroll 1
    for (int batch = 0; batch + 1 < batches; batch += 2) {
      step<0>(sums, decoder, batch > 0);
      step<1>(sums, decoder, true);
    }
    if (C::kFp8 && batches % 2) step<0>(sums, decoder, batches > 1);
  }

  __device__ __forceinline__ void drain(typename C::Sums& sums) {
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
    release();
  }

 private:
  template <int kParity>
  __device__ __forceinline__ void step(typename C::Sums& sums, const typename C::Decoder& decoder,
                                       bool follows) {
    uint4 fragments[4];
    ring_.wait_full();
    decode<kParity>(decoder, fragments);
    const uint64_t input = ptx::wgmma_descriptor(smem_ + ring_.stage() * C::kStageBytes);
    ptx::pin(fragments);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::wgmma<C::kOperand>(sums, fragments[i], input + 2 * i);
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<1>();
    if (follows) release();
    in_use_ = ring_.empty_barrier();
    ring_.advance();
    if (C::kFp8 || kParity == 1) {
      if ((buffer_ += buffer_bytes_) == buffers_end_) buffer_ = buffers_;
    }
  }

  template <int kParity>
  __device__ __forceinline__ void decode(const typename C::Decoder& decoder, uint4 (&fragments)[4]) const {
    if constexpr (C::kFp8) {
      const uint4 low = ptx::ld_shared_v4(buffer_ + codes_),
                  high = ptx::ld_shared_v4(buffer_ + codes_ + 8 * kRowBytes);
      decoder.chunk(low, high, ptx::ld_shared_v2(buffer_ + scales_), threadIdx.x % 4, fragments);
    } else {
      constexpr bool kNvfp4 = C::kFormat == Format::kNvfp4;
      const uint4 words = ptx::ldmatrix_x4(buffer_ + (codes_ ^ kParity * 2 * kChunkBytes));
      const uint2 scale_words = ptx::ld_shared_v2(buffer_ + scales_ + (kNvfp4 ? kParity * kSliceBytes : 0));
      const auto scales = [&](int step) {
        return decoder.scales(scale_words, kNvfp4 ? step : 2 * kParity + step / 2);
      };
      decoder.chunk_in_order(words.x, words.y, scales(0), scales(1), fragments[0], fragments[1]);
      decoder.chunk_in_order(words.z, words.w, scales(2), scales(3), fragments[2], fragments[3]);
    }
  }

  __device__ __forceinline__ void release() const {
    if (releases_) ptx::mbarrier_arrive_cluster(in_use_ + peer_offset_);
  }

  Ring ring_;
  uint32_t smem_, buffer_bytes_, buffers_, buffers_end_, buffer_, codes_, scales_, peer_offset_, in_use_ = 0;
  bool releases_;
};

// A warpgroup transposes its 64 rows through shared memory, a few tokens at a time, and TMA stores them.
template <class C, Dtype kDtype>
__device__ __forceinline__ void store_by_tma(const Params& p, const Work& work, const typename C::Sums& sums,
                                             RowTerms low, RowTerms high, const float* input_scales,
                                             uint32_t smem, int warp, int& turn) {
  constexpr int kBlocks = WgmmaSmem::kStoreTokens / 8;
  const int lane = threadIdx.x % 32, warpgroup = warp / 4;
  const uint32_t lane_offset =
      (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const bool leader = threadIdx.x % 128 == 0;
#pragma unroll
  for (int first = 0; first < C::kTokens / 8; first += kBlocks) {
    uint32_t pairs[kBlocks][2];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float2 scale =
          C::kFp8 ? reinterpret_cast<const float2*>(input_scales)[4 * (first + i) + lane % 4] : float2{1, 1};
      const float (&block)[4] = sums[first + i];
      pairs[i][0] = narrow_pair(low.apply(block[0], scale.x), low.apply(block[1], scale.y), kDtype);
      pairs[i][1] = narrow_pair(high.apply(block[2], scale.x), high.apply(block[3], scale.y), kDtype);
    }
    const uint32_t buffer =
        smem + p.smem.stores + (warpgroup * WgmmaSmem::kStoreBuffers + turn) * WgmmaSmem::kStoreBytes;
    turn = (turn + 1) % WgmmaSmem::kStoreBuffers;
#pragma unroll
    for (int i = 0; i < kBlocks; i += 2) {
      ptx::stmatrix_x4_trans(buffer + i * 8 * 128 + lane_offset,
                             {pairs[i][0], pairs[i][1], pairs[i + 1][0], pairs[i + 1][1]});
    }
    ptx::fence_proxy_async();
    // One barrier says both that this buffer is written and that the next one has been read.
    if (leader) ptx::cp_async_bulk_wait_group_read<WgmmaSmem::kStoreBuffers - 2>();
    ptx::bar_sync(2 + warpgroup, 128);
    if (leader) {
      ptx::tma_store_2d(&p.output, work.first_row + 64 * warpgroup, work.tokens.begin + 8 * first, buffer);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// The way out for split K, ragged experts and outputs that TMA cannot address. It ends the CTA's work.
template <class C>
__device__ __forceinline__ void reduce_and_store(const Params& p, const Walk& walk, const Work& work,
                                                 const typename C::Sums& sums, RowTerms low, RowTerms high,
                                                 uint8_t* smem, int warp) {
  const int lane = threadIdx.x % 32, threads = 2 * p.rows;
  const SumTile tile(smem, p.rows);
  ptx::bar_sync(1, threads);  // every warp is done with the ring
#pragma unroll
  for (int block = 0; block < C::kTokens / 8; ++block) tile.set_fragment(8 * block, 16 * warp, sums[block]);
  if (lane % 4 < 2) tile.set_terms(16 * warp + lane / 4 + lane % 4 * 8, lane % 4 ? high : low);
  if (p.split_k == 1) {
    ptx::bar_sync(1, threads);
    tile.store(p.problem, work.tokens, work.first_row, p.input_scales, threads);
    return;
  }
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
  tile.store(p.problem, work.tokens, work.first_row, p.input_scales, threads, walk.k_part, p.split_k,
             [&](const float* sums) {
               float4 parts[kMaxCluster] = {};
#pragma unroll
               for (int part = 0; part < kMaxCluster; ++part) {
                 if (part < p.split_k)
                   parts[part] = ptx::ld_shared_cluster_v4(
                       ptx::mapa(ptx::shared_address(sums), part * p.multicast + walk.pair_rank));
               }
#pragma unroll
               for (int part = 1; part < kMaxCluster; ++part) parts[0] += parts[part];
               return parts[0];
             });
}

template <class C>
__device__ __forceinline__ void consume(const Params& p, Walk walk, Work work, uint8_t* smem, Ring ring,
                                        int warp) {
  using Decoder = typename C::Decoder;
  const Problem& problem = p.problem;
  Multiplier<C> multiplier(p, walk, ptx::shared_address(smem), ring, warp);
  float* input_scales = reinterpret_cast<float*>(smem + p.smem.input_scales) + warp / 4 * C::kTokens;
  ptx::griddepcontrol_wait();

  for (int turn = 0;; work = walk.work(p, C::kTokens)) {
    const int row = work.first_row + 16 * warp + threadIdx.x % 32 / 4;
    const PendingRow low(problem, work.expert, row), high(problem, work.expert, row + 8);
    typename C::Sums sums = {};
    ptx::pin(sums);
    multiplier.run(sums, Decoder(low.info, high.info), walk.k_tiles.size());

    // The last batch is still running, which hides these loads.
    const RowTerms low_terms = low.terms<Decoder>(problem.dtype),
                   high_terms = high.terms<Decoder>(problem.dtype);
    const bool tma_store = !C::kSmall && p.tma_store;
    if (C::kFp8 && tma_store) {
#pragma unroll
      for (int token = threadIdx.x % 128, i = 0; i < ceil_div(C::kTokens, 128); ++i, token += 128) {
        if (token < C::kTokens)
          input_scales[token] = p.input_scales[min(work.tokens.begin + token, problem.m - 1)];
      }
      ptx::bar_sync(2 + warp / 4, 128);
    }
    multiplier.drain(sums);

    if (!tma_store) {
      reduce_and_store<C>(p, walk, work, sums, low_terms, high_terms, smem, warp);
      break;
    }
    if constexpr (!C::kSmall) {
      const auto store = [&](auto dtype) {
        store_by_tma<C, dtype()>(p, work, sums, low_terms, high_terms, input_scales,
                                 ptx::shared_address(smem), warp, turn);
      };
      if ((C::kFp8 ? problem.dtype : C::kDtype) == Dtype::kBf16) {
        store(std::integral_constant<Dtype, Dtype::kBf16>{});
      } else {
        store(std::integral_constant<Dtype, Dtype::kFp16>{});
      }
    }
    if (!walk.next(p)) {
      ptx::cp_async_bulk_wait_group_read<0>();
      break;
    }
  }
  // Shared memory must outlive the other CTAs' reads and arrivals.
  if (p.split_k * p.multicast > 1) {
    ptx::barrier_cluster_arrive_relaxed();
    ptx::barrier_cluster_wait();
  }
}

template <class C>
__global__ void __launch_bounds__(C::kMaxThreads, C::kCtasPerSm)
    wgmma_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t smem[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), consumer_warps = p.rows / 16;
  if (p.knob & 1) ptx::griddepcontrol_launch_dependents();
  const Ring ring(ptx::shared_address(smem) + p.smem.barriers, p.stages);
  if (threadIdx.x < p.stages) {
    ring.init_stage(threadIdx.x, 1, consumer_warps * p.multicast);
    ptx::fence_mbarrier_init();
  }
  const Walk walk(p);
  const Work work = walk.work(p, C::kTokens);
  if (work.tokens.size() == 0) return;
  if (p.split_k * p.multicast > 1) {
    ptx::barrier_cluster_arrive_relaxed();
    ptx::barrier_cluster_wait();
  }
  __syncthreads();

  if (warp >= consumer_warps) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (warp == consumer_warps && ptx::elect_sync())
      produce<C>(p, walk, work, ptx::shared_address(smem), ring);
  } else {
    ptx::setmaxnreg_inc<C::kConsumerRegisters>();
    consume<C>(p, walk, work, smem, ring, warp);
  }
}

}  // namespace

void run_wgmma(const Call& call) {
  const auto& [card, plan, problem, scratch, stream] = call;
  const Weights& weights = problem.weights;
  const bool fp8 = plan.kernel == Kernel::kWgmmaFp8;
  Params p{.problem = problem,
           .order = {ceil_div(weights.n, plan.rows * plan.multicast),
                     count_token_tiles(problem.m, problem.experts, plan.tokens)},
           .smem = WgmmaSmem(weights.format, fp8, plan.rows, plan.tokens, plan.stages),
           .rows = plan.rows,
           .stages = plan.stages,
           .split_k = plan.split_k,
           .multicast = plan.multicast,
           .tma_store = wgmma_is_persistent(plan.tokens, plan.split_k, weights.n, problem.offsets)};
  p.knob = getenv("KNOB") ? atoi(getenv("KNOB")) : 0;
  if (getenv("BAND")) p.order.band = atoi(getenv("BAND"));
  const Input input = prepare_input(call);
  const int element = fp8 ? 1 : 2;
  p.input = tensor_map(input.bytes,
                       {{input.row_bytes / element, element, 128 / element},
                        {problem.m, input.stride_bytes, plan.tokens / plan.multicast}},
                       CU_TENSOR_MAP_SWIZZLE_128B);
  p.input_scales = input.scales;
  const int cluster = plan.split_k * plan.multicast;
  int clusters = p.order.count();
  if (p.tma_store) {
    p.output = tensor_map(problem.out,
                          {{weights.n, 2, 64}, {problem.m, int64_t(weights.n) * 2, WgmmaSmem::kStoreTokens}},
                          CU_TENSOR_MAP_SWIZZLE_128B);
    clusters = std::min(clusters, card.cluster_sms[cluster - 1] / cluster);
  }
  const Launch how{.grid = dim3(clusters * cluster),
                   .threads = 2 * plan.rows + 128,
                   .smem_bytes = p.smem.total,
                   .cluster = cluster,
                   .overlap = true,
                   .stream = stream};
  select_format(weights.format, [&](auto format) {
    if (fp8) {
      select<64, 96, 128, 160, 192, 224, 256>(plan.tokens, [&](auto tokens) {
        launch<wgmma_kernel<Config<Operand::kE4m3, format(), tokens()>>>(how, p);
      });
      return;
    }
    select<Operand::kBf16, Operand::kFp16>(
        problem.dtype == Dtype::kBf16 ? Operand::kBf16 : Operand::kFp16, [&](auto operand) {
          select<16, 32, 48, 64, 96, 128, 160, 192, 224, 256>(plan.tokens, [&](auto tokens) {
            launch<wgmma_kernel<Config<operand(), format(), tokens()>>>(how, p);
          });
        });
  });
}

}  // namespace tcgen::cuda
