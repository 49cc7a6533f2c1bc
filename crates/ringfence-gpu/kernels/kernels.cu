// `scripts/build-ptx` compiles this to `kernels.ptx`, which the library embeds.
#include "collective.cuh"
#include "exchange.cuh"
#include "handoff.cuh"
#include "finite.cuh"
#include "norm.cuh"
#include "quantized.cuh"
#include "solo.cuh"
