// Each kernel family lists the plans that it can run and estimates their time.
#pragma once

#include "dispatch/plan.h"
#include "gemm/sizes.h"

namespace tcgen {

void offer_skinny(const Card& card, const Shape& shape, const Offer& offer);
void offer_stream(const Card& card, const Shape& shape, const Offer& offer);
void offer_tiled(const Card& card, const Shape& shape, bool fp8, const Offer& offer);
void offer_wgmma(const Card& card, const Shape& shape, bool fp8, const Offer& offer);
// The FP4 x FP4 kernels, of either Blackwell family.
void offer_fp4(const Card& card, const Shape& shape, const Offer& offer);

}  // namespace tcgen
