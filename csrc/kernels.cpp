// Every kernel, compiled once for each instruction set. EMBPACK_ISA names the set.
#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "calls.h"
#include "system.h"

#if defined(EMBPACK_AVX512) || defined(EMBPACK_AVX2)
#include <immintrin.h>
#elif defined(EMBPACK_NEON)
#include <arm_neon.h>
#endif

namespace embpack {
namespace {
namespace isa {

// clang-format off: each needs those above it
#include "vector.h"
#include "locate.h"
#include "trellis.h"
#include "decode.h"
#include "transform.h"
#include "lookup.h"
#include "bag_tile.h"
#include "bag.h"
#include "integer.h"
#include "activations.h"
#include "linear_rows.h"
#include "linear_panels.h"
#include "linear.h"
#if defined(__AVX512VBMI__)
#include "linear_tiles.h"
#endif
#if defined(EMBPACK_AVX2)
#include "scan_pairs.h"
#else
constexpr auto interleave = nullptr;
#endif
#include "scan.h"
#include "attend.h"
#include "range_search.h"
#include "encode_fused.h"
#include "encode.h"
#include "gptq.h"
#include "read_only.h"
// clang-format on

// Without wide or dot-product instructions, torch's float matrix product wins beyond a few tokens.
constexpr i64 kTokenLimit = Narrow::kWords == 1 ? INT64_MAX : kFewTokens;

}  // namespace isa
}  // namespace

#define QUOTED(name) #name
#define NAMED(name) name##_kernels
#define DEFINE_KERNELS(name, linear)     \
  extern const Kernels NAMED(name) = {   \
      QUOTED(name),                      \
      isa::kTokenLimit,                  \
      isa::lookup,                       \
      isa::bag,                          \
      isa::linear,                       \
      isa::scan,                         \
      isa::interleave,                   \
      isa::attend,                       \
      isa::unpack,                       \
      isa::encode,                       \
      isa::round_with_feedback,          \
      isa::peaks,                        \
      isa::read_only};
DEFINE_KERNELS(EMBPACK_ISA, linear)
#if defined(__AVX512VBMI__)
DEFINE_KERNELS(amx, linear_with_tiles)
#endif

}  // namespace embpack
