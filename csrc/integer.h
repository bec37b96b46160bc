// Integer products of codes and activations, for both linear kernels.
//
// A token's activations are rounded to 16 bits, on one scale. A lane multiplies four codes by four
// activations, which two 32-bit words hold: as their high and low bytes where the CPU has a byte
// dot product, and otherwise as the even and the odd pair.
#pragma once

constexpr float kLargestActivation = 127 * 256 + 127;  // both its bytes fit int8
constexpr int kMostSteps = 64;                         // before a 32-bit sum could overflow

#if defined(EMBPACK_DOT_BYTES)

struct Codes {
  static constexpr int kParts = 1;
  Ints part[kParts];
};
INLINE Codes codes_of_bytes(Ints bytes) { return {bytes}; }
INLINE Codes codes_of_pairs(Shorts even, Shorts odd) { return {(Ints)(even | odd << 8)}; }

struct Sum {
  Ints high{}, low{};
  INLINE void add(const Codes& codes, Ints first, Ints second) {
    high = dot_bytes(high, codes.part[0], first);
    low = dot_bytes(low, codes.part[0], second);
  }
  INLINE Floats total() const { return to_floats((Ints)(((Words)high << 8) + (Words)low)); }

  // The total of one short run, in a single register.
  template <int Count>
  static INLINE Floats of(const Codes (&codes)[Count], const Ints* words) {
    Ints sum{};
    UNROLL for (int v = 0; v < Count; ++v) sum = dot_bytes(sum, codes[v].part[0], words[2 * v]);
    sum = (Ints)((Words)sum << 8);
    UNROLL for (int v = 0; v < Count; ++v) sum = dot_bytes(sum, codes[v].part[0], words[2 * v + 1]);
    return to_floats(sum);
  }
};

INLINE void split(const short* __restrict values, i64 count, u8* __restrict first, u8* __restrict second) {
  for (i64 i = 0; i < count; ++i) first[i] = (values[i] + 128) >> 8, second[i] = values[i];
}

#else

struct Codes {
  static constexpr int kParts = 2;
  Ints part[kParts];
};
INLINE Codes codes_of_pairs(Shorts even, Shorts odd) { return {(Ints)even, (Ints)odd}; }
INLINE Codes codes_of_bytes(Ints bytes) {
  return codes_of_pairs((Shorts)bytes & 255, (Shorts)bytes >> 8);
}

struct Sum {
  Ints sum{};
  INLINE void add(const Codes& codes, Ints first, Ints second) {
    sum = dot_shorts(dot_shorts(sum, codes.part[0], first), codes.part[1], second);
  }
  INLINE Floats total() const { return to_floats(sum); }

  template <int Count>
  static INLINE Floats of(const Codes (&codes)[Count], const Ints* words) {
    Sum sum;
    UNROLL for (int v = 0; v < Count; ++v) sum.add(codes[v], words[2 * v], words[2 * v + 1]);
    return sum.total();
  }
};

INLINE void split(const short* __restrict values, i64 count, u8* __restrict first, u8* __restrict second) {
  for (i64 i = 0; i < count; i += 2) store(first + i, values[i]), store(second + i, values[i + 1]);
}

#endif

// What is taken from each 8-bit code to make it fit the instruction.
#if defined(EMBPACK_SIGNED_CODES)
constexpr unsigned kByteBias = 128;
#else
constexpr unsigned kByteBias = 0;
#endif

// kStepCodes codes of any width, in their own order.
class Unpacker {
 public:
  Unpacker() = default;
  explicit INLINE Unpacker(int bits, bool trellis) : bits_(bits), trellis_(trellis), levels_(trellis ? bits : 1) {
    const Ints lane = lane_numbers();
#if defined(__AVX512VBMI__)
    // Each 64 bits take the bytes of eight codes, and then each byte picks its code from those.
    bytes_ = (lane / 2 * bits + lane % 2 * 4) * 0x01010101 + 0x03020100;
    shifts_ = (lane % 2 * 0x04040404 + 0x03020100) * bits;
#else
    // Each 16 bits take the bytes of two codes, and a product moves the pair to their top.
    const Ints even = lane % 4 * 4 * bits, odd = even + 2 * bits;
    auto pick = [](Ints bit) { return ((bit >> 3) * 0x0101 + 0x0100) & 0x0f0f; };
    auto raise = [bits](Ints bit) { return (Ints{} + 1) << (16 - 2 * bits - (bit & 7)); };
    bytes_ = pick(even) | pick(odd) << 16;
    shifts_ = raise(even) | raise(odd) << 16;
#endif
  }

  INLINE int step_bytes() const { return kStepCodes / 8 * bits_; }

  INLINE Codes operator()(const u8* from, bool starts_row) const {
    if (trellis_) return codes_of_bytes((Ints)((Words)levels_(from, starts_row) ^ kByteBias * 0x01010101));
    if (bits_ == 8) return codes_of_bytes((Ints)(load<Words>(from) ^ kByteBias * 0x01010101));
    const unsigned short mask = (1 << bits_) - 1;
#if defined(__AVX512VBMI__)
    const __m512i bytes = _mm512_permutexvar_epi8((__m512i)bytes_, load<__m512i>(from));
    return {(Ints)_mm512_multishift_epi64_epi8((__m512i)shifts_, bytes) & mask * 0x01010101};
#else
    const Shorts pairs = (Shorts)shuffle_bytes(load_parts(from, 2 * bits_), bytes_) * (Shorts)shifts_;
    return codes_of_pairs(pairs >> (16 - 2 * bits_) & mask, pairs >> (16 - bits_));
#endif
  }

 private:
  int bits_;
  bool trellis_;
  TrellisReader levels_;
  Ints bytes_, shifts_;
};

// For kLanes groups: a value is unpacked code * scale + offset. Both are zero past the last group.
struct Affine {
  Floats scale, offset;
};

// The usual layout: float16 scales, and a grid that stores no offsets.
INLINE bool is_usual(const Layout& layout) { return layout.scale_type == Type::f16 && layout.zero > 0; }

INLINE Affine load_affine(const Layout& layout, const u8* row, int first_group) {
  const GroupTerms terms = load_terms(layout, row, first_group);
  const Floats zero = kByteBias && (layout.bits == 8 || layout.trellis) ? terms.zero - float(kByteBias) : terms.zero;
  const Ints present = lane_numbers() < layout.groups - first_group;
  return {present ? terms.scale : Floats{}, present ? fma(terms.scale, -zero, terms.offset) : Floats{}};
}

// Tokens, rounded. A result is (sum over the rounded values) * step + shift.
class Activations {
 public:
  Activations(const Table& table, i64 tokens)
      : table_(table), columns(round_up(table.format.width, 2 * kStepCodes)),
        groups_(round_up(table.format.layouts[0].groups, kLanes)),
        values_(2 * tokens * columns), sums_(4 * tokens * groups_), terms_(8 * tokens) {}

  // `scratch` is a Row of `columns`.
  void round(i64 token, const u8* input, float* scratch) const {
    const Layout& layout = table_.format.layouts[0];
    std::memcpy(scratch, input, 4 * layout.width);
    std::memset(scratch + layout.width, 0, 4 * (columns - layout.width));
    shift(token) = table_.format.adaptive ? Transform(table_).project(scratch) : 0;
    Floats peaks{};
    for (int at = 0; at < columns; at += kLanes) peaks = greater(peaks, abs(load<Floats>(scratch + at)));
    const float peak = max(reduce(peaks, greater)[0], 0x1p-100f);
    // NaN or infinity in a token makes all its results NaN.
    const bool finite = reduce(peaks, greater)[0] < __builtin_inff();
    step(token) = finite ? peak / kLargestActivation : __builtin_nanf("");
    if (!finite) return;
    for (int at = 0; at < columns; at += kLanes) {
      const Floats rounded = nearest(load<Floats>(scratch + at) * (kLargestActivation / peak));
      store(values(token) + at, __builtin_convertvector(__builtin_convertvector(rounded, Ints), Halves));
    }
    for (int group = 0; group < layout.groups; ++group) {
      const short* value = values(token) + group * layout.group;
      i64 sum = 0;
      for (int at = 0; at < min(layout.group, layout.width - group * layout.group); ++at) sum += value[at];
      group_sums(token)[group] = sum;
    }
  }

  INLINE short* values(i64 token) const { return values_.as<short>() + token * columns; }
  INLINE float* group_sums(i64 token) const { return sums_.as<float>() + token * groups_; }
  INLINE float& step(i64 token) const { return terms_.as<float>()[2 * token]; }
  INLINE float& shift(i64 token) const { return terms_.as<float>()[2 * token + 1]; }

 private:
  const Table& table_;

 public:
  const i64 columns;  // the width, padded with zeros

 private:
  const i64 groups_;
  Buffer values_, sums_, terms_;
};

// Writes the results of `count` rows from `row` on, adding the bias.
INLINE void write_results(const LinearCall& call, i64 token, i64 row, Floats results, i64 count) {
  if (call.bias) results += load_floats(call.bias.data + 4 * row, count);
  write(call.out, token * call.table.rows + row, results, count);
}
