#include "cpu/linear.h"

#include <vector>

#include "quantize/convert.h"

namespace tcgen::cpu {

void linear(const Problem& p, ParallelFor parallel_for) {
  std::vector<float> x(int64_t(p.m) * p.k), w(int64_t(p.weights.n) * p.k);
  for (int64_t i = 0; i < int64_t(x.size()); ++i)
    x[i] = load_as_float(p.x, p.dtype, i / p.k * p.x_stride + i % p.k);
  const DequantizeJob job{p.weights, p.k, w.data(), Dtype::kFp32};
  parallel_for(p.weights.n, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * ceil_div(p.k, 16); i < end * ceil_div(p.k, 16); ++i) job(i);
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t m = 0; m < p.m; ++m) {
        float sum = 0;
        for (int k = 0; k < p.k; ++k) sum += x[m * p.k + k] * w[n * p.k + k];
        store_float(p.out, p.dtype, m * p.weights.n + n,
                    sum + (p.bias ? load_as_float(p.bias, p.dtype, n) : 0));
      }
    }
  });
}

}  // namespace tcgen::cpu
