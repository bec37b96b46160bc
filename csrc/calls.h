// The core's entry points. Each checks its arguments, then runs the chosen instruction set.
// They throw std::invalid_argument, or std::out_of_range for an id.
#pragma once

#include "table.h"

namespace embpack {

struct LookupCall {
  const Table& table;
  Array ids, row_map, out;
  int threads;
};

struct Feature {
  const Table* table;
  Mode mode;
};

// Bag b of feature f starts at offsets[f * batch + b]. The output is [batch, sum of widths].
struct BagCall {
  const Feature* features;
  i64 feature_count;
  Array ids, offsets, weights, row_map, out;
  i64 padding;  // an id that is left out, or -1
  bool include_last_offset;
  int threads;

  INLINE i64 batch() const { return (offsets.size - include_last_offset) / feature_count; }
  INLINE i64 bound(i64 bag) const { return bag < offsets.size ? offsets.index(bag) : ids.size; }
};

struct LinearCall {
  const Table& table;
  Array x, bias, out;
  int threads;
  bool narrow = false;  // activations may have 8 bits in place of 16
  int rescored = 0;     // if they do, a token's top logits, this many, are recomputed in float32
};
constexpr int kMostProducts = 8;  // that one call runs on the same input

// Each query's best rows by their rounded products, in no order. The table is cut into `parts`, one
// for each thread. `scores` and `ids` are [queries, parts, count], and an empty place has the id -1.
struct ScanCall {
  const Format& format;
  Array bytes;
  i64 rows;
  Array x;
  Metric metric;  // under l2, a score is the product less half of the row's squared length
  Array lengths;  // of the rows, unless the metric is dot
  Array mask;     // optional: a byte for each row, for all queries or for each; 0 leaves it out
  Array scores, ids;
  Array interleaved;  // optional: what `interleave` wrote for this table
  bool narrow;
  int parts;
};

// `queries` and `out` are [batch, heads * group, width], and `keys` and `values` [batch, heads, places,
// width]. `mask` has a byte for each place, for the whole batch or for each of it; 0 leaves it out.
struct AttendCall {
  Array queries, keys, values, mask, out;
  i64 group, places, width;
  float scale;
  int threads;
};
constexpr int kHeadMultiple = 16;  // of a head's width

// Fills the tiers of `unpacked`, whose format is the table's `unpacked()`.
struct UnpackCall {
  const Table &table, &unpacked;
  int threads;
};

// Also writes what PeaksCall does. A row that is not finite gets bytes that mean nothing.
struct EncodeCall {
  Layout layout;
  Array weight, out, peaks;
  bool search, signed_scales;
  int threads;
};

// GPTQ on rows. The rounded values replace `values`, and `codes` gets a byte for each. `lower`
// [width, width] and `costs` [width] are the Hessian's LDL factor and pivots; without them it is
// round to nearest. The fields after `threads` are not for a trellis.
struct FeedbackCall {
  Layout layout;
  Array values, codes, lower, costs;
  int threads;
  Array levels{};  // uneven levels, ascending; by default they are even, and centred on zero
  // A value is level * scale + offset. Each row tries these, [candidates, rows], and `best` gets
  // the index of its cheapest. Without them the rows are in units of their scale.
  Array scales{}, offsets{}, best{};
  // With a codebook, `levels` are magnitudes, and `vector` columns take one of its entries of
  // indices into them. A code is such an index, plus kVectorColumns if the value is negative.
  Array codebook{};
  int vector = 0;
  bool even_signs = false;  // of every kVectorColumns, an even number are negative
};
constexpr int kVectorColumns = 8, kMostEntries = 1024, kMostHalves = 81, kMostCandidates = 256;

// Writes the largest magnitude of each row; NaN counts as the largest of all.
struct PeaksCall {
  Array weight, out;
  int threads;
};

void run(const LookupCall&);
void run(const BagCall&);
void run(const LinearCall*, int count);  // they have one input
void run(const ScanCall&);
// A copy of the table that `scan` reads faster. Returns its size, and writes it if `out` is given.
// The size is 0 where the format or the CPU gains nothing by one.
i64 interleave(const Table&, Array out);
void run(const AttendCall&);
void unpack(const Format&, Array bytes, Array out, int threads);
void run(const EncodeCall&);
void run(const FeedbackCall&);
void run(const PeaksCall&);
// Reads the rows that `ids` names, or else every byte, and computes next to nothing:
// the memory-bandwidth bound of a kernel.
void read_only(const Table&, Array bytes, Array ids, int threads);

// The most tokens for which `linear` beats decoding rows for a float matrix product.
// It is 0 where `linear` does not take the format.
i64 linear_token_limit(const Format&);

// One instruction set's kernels. They return false on meeting an id, an offset or a map entry
// that is out of range, without having followed it.
struct Kernels {
  const char* name;
  i64 token_limit;
  bool (*lookup)(const LookupCall&);
  bool (*bag)(const BagCall&);
  bool (*linear)(const LinearCall*, int count);
  bool (*scan)(const ScanCall&);
  i64 (*interleave)(const Table&, u8* out);  // only AVX2 has it
  void (*attend)(const AttendCall&);
  void (*unpack)(const UnpackCall&);
  void (*encode)(const EncodeCall&);
  void (*round_with_feedback)(const FeedbackCall&);
  void (*peaks)(const PeaksCall&);
  bool (*read_only)(const Table&, Array, Array, int);
};

// The instruction sets that this CPU has, the best first, followed by a null.
const Kernels* const* available_kernels();
void select_kernels(const char* name);
const Kernels& selected_kernels();

[[noreturn]] void refuse(const char* reason);
INLINE void require(bool condition, const char* reason) {
  if (!condition) refuse(reason);
}
INLINE bool is_float(Type type) {
  return type == Type::f32 || type == Type::f16 || type == Type::bf16;
}

}  // namespace embpack
