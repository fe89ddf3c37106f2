// CUTLASS's own block-scaled GEMM for sm_100, as its builders make it: a witness for the instruction model.
// -DPAIR=0|1 picks one CTA or a pair, -DMXFP4=0|1 the format.
#include <cutlass/cutlass.h>

#include <cutlass/device_kernel.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/util/packed_stride.hpp>

using namespace cute;
namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cutlass::arch::OpClassBlockScaledTensorOp, cutlass::arch::Sm100;
using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;

using Operand = conditional_t<MXFP4, cutlass::mx_float4_t<float_e2m1_t>, cutlass::nv_float4_t<float_e2m1_t>>;
using MmaTile = conditional_t<PAIR, Shape<_256, _256, _256>, Shape<_128, _128, _256>>;
using Cluster = Shape<Int<1 + PAIR>, _1, _1>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    Sm100, OpClassBlockScaledTensorOp, MmaTile, Cluster, Shape<_128, _64>, float, float, void, RowMajor, 4,
    float, RowMajor, 4,
    conditional_t<PAIR, epilogue::TmaWarpSpecialized2Sm, epilogue::TmaWarpSpecialized1Sm>>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    Sm100, OpClassBlockScaledTensorOp, Operand, RowMajor, 32, Operand, ColumnMajor, 32, float, MmaTile,
    Cluster, gemm::collective::StageCount<3>, gemm::collective::KernelScheduleAuto>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue,
                                           gemm::StaticPersistentScheduler>;

extern "C" int multiply(const float_e2m1_t* a, const Operand::ScaleFactorType* a_scales,
                        const float_e2m1_t* b, const Operand::ScaleFactorType* b_scales, float* out, int m,
                        int n, int k, int sms) {
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  const auto shape = make_shape(m, n, k, 1);
  Kernel::Arguments arguments{
      gemm::GemmUniversalMode::kGemm,
      shape,
      {a, cutlass::make_cute_packed_stride(Kernel::StrideA{}, {m, k, 1}), b,
       cutlass::make_cute_packed_stride(Kernel::StrideB{}, {n, k, 1}), a_scales,
       Scales::tile_atom_to_shape_SFA(shape), b_scales, Scales::tile_atom_to_shape_SFB(shape)},
      {{1.0f, 0.0f}, nullptr, {}, out, cutlass::make_cute_packed_stride(Kernel::StrideD{}, {m, n, 1})}};
  arguments.hw_info.sm_count = sms;
  if (!Kernel::can_implement(arguments)) return cudaErrorInvalidValue;
  Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);

  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {1 + PAIR, 1, 1};
  const cudaLaunchConfig_t config{Kernel::get_grid_shape(params),
                                  Kernel::get_block_shape(),
                                  Kernel::SharedStorageSize,
                                  nullptr,
                                  &cluster,
                                  1};
  const auto kernel = cutlass::device_kernel<Kernel>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize);
  return cudaLaunchKernelEx(&config, kernel, params);
}
