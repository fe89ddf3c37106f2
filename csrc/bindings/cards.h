#pragma once

#include "dispatch/plan.h"

namespace tcgen::bindings {

// The facts of a CUDA device, probed once.
const Card& card_of(int device);

}  // namespace tcgen::bindings
