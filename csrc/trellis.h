// Trellis codes to their levels. formats/adaptive.py defines them.
#pragma once

// The positive levels of 1-bit codes, then those of 2-bit codes, and so on.
constexpr u8 kPositiveLevels[] = {
    36, 125,
    13, 40, 71, 124,
    5, 15, 26, 37, 50, 65, 87, 121,
    2, 6, 11, 15, 20, 25, 30, 35, 41, 47, 54, 62, 72, 84, 101, 126,
    1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 26, 28, 30, 32,
    35, 37, 40, 43, 46, 49, 52, 56, 60, 65, 70, 76, 83, 92, 103, 122,
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
    25, 26, 27, 28, 29, 30, 31, 32, 33, 35, 36, 37, 38, 40, 41, 42, 44, 45, 47, 48,
    50, 52, 53, 55, 57, 59, 61, 63, 66, 68, 71, 74, 77, 81, 85, 90, 96, 103, 112, 127};

constexpr int trellis_level(int bits, int index) {
  const int half = 1 << bits;
  return index < half ? -kPositiveLevels[2 * half - 3 - index] : kPositiveLevels[index - 2];
}

// A column's window is the path bit before its code, and then the code. Once the two path bits
// before that have been XORed into its top bit, it indexes this table.
struct WindowLevels {
  alignas(64) u8 of[kMostTrellisBits + 1][128] = {};
  alignas(64) unsigned short as_shorts[kMostTrellisBits + 1][128] = {};
  alignas(16) u8 of_nibbles[2][16] = {};  // 4-bit windows, one table for each first bit
  alignas(16) u8 of_codes[kMostTrellisBits + 1][128] = {};  // the same with the first bit above the code
  constexpr WindowLevels() {
    for (int bits = 1; bits <= kMostTrellisBits; ++bits)
      for (int window = 0; window < 128; ++window) {
        const int low = (window & ((1 << bits) - 1)) >> 1, top = window >> bits & 1;
        as_shorts[bits][window] = of[bits][window] = kLevelZero + trellis_level(bits, 4 * low + 2 * top + (window & 1));
        of_codes[bits][(window & 1) << bits | top << (bits - 1) | low] = of[bits][window];
      }
    for (int window = 0; window < 32; ++window) of_nibbles[window & 1][window >> 1] = of[4][window];
  }
};
constexpr WindowLevels kWindowLevels;

// The levels of a vector of 4-bit codes: those of the even columns, and those of the odd ones.
// The earlier path bits are in the same places of the two bytes before.
INLINE void nibble_levels(const u8* from, bool starts_row, Ints (&levels)[2]) {
  const Words own = load_once(from);
  Words last = load_once(from - 1), older = load_once(from - 2);
  if (starts_row) last &= Words{0xff} ^ ~0u, older &= Words{0xffff} ^ ~0u;
  const auto look_up = [](Words codes, Words sum, Chars after_step) __attribute__((always_inline)) {
    const Ints index = (Ints)((codes ^ (sum & 0x08080808)) & 0x0f0f0f0f);
    return (Ints)(after_step != 0 ? (Chars)shuffle_bytes(repeat<16>(kWindowLevels.of_nibbles[1]), index)
                                  : (Chars)shuffle_bytes(repeat<16>(kWindowLevels.of_nibbles[0]), index));
  };
  levels[0] = look_up(own, last ^ older >> 4, (Chars)last < 0);
  levels[1] = look_up(own >> 4, last ^ last >> 4, (Chars)own & 8);
}

// The levels of codes that were unpacked to bytes. The three codes before lie before them.
template <int Bits>
INLINE Ints byte_levels(const u8* from) {
  constexpr unsigned tops = 0x01010101 << (Bits - 1);
  const Words own = load_once(from), last = load<Words>(from - 1), older = load<Words>(from - 2) ^ load<Words>(from - 3);
  const u8* const table = kWindowLevels.of_codes[Bits];
  if constexpr (Bits < 4) return shuffle_bytes(repeat<16>(table), (Ints)((own ^ (older & tops)) | (last & tops) << 1));
  // A shuffle reads four bits of the code. Each further bit chooses between two results.
  const Words choices[] = {own << 3, (own ^ older) << (8 - Bits), last << (8 - Bits)};
  Chars found[8];
  constexpr int count = Bits == 6 ? 8 : 4;
  UNROLL for (int at = 0; at < count; ++at) found[at] = (Chars)shuffle_bytes(repeat<16>(table + 16 * at), (Ints)own);
  UNROLL for (int left = count / 2, choice = Bits != 6; left; left /= 2, ++choice)
    UNROLL for (int at = 0; at < left; ++at) found[at] = (Chars)choices[choice] < 0 ? found[2 * at + 1] : found[2 * at];
  return (Ints)found[0];
}

// The levels of kStepCodes columns, one to a byte. It reads from two bytes before their codes.
class TrellisReader {
 public:
  TrellisReader() = default;
  explicit INLINE TrellisReader(int bits) : bits_(bits) {
    const Ints lane = lane_numbers();
#if defined(__AVX512VBMI__)
    // Each 64 bits take the bytes of eight codes and the two before.
    bytes_ = (lane / 2 * bits + lane % 2 * 4) * 0x01010101 + 0x03020100;
    windows_ = (lane % 2 * 0x04040404 + 0x03020100) * bits + 0x0f0f0f0f;
#else
    // Each 16 bits serve two columns, one after the other. They take the bytes of a window, and a
    // product raises it to their top; or they take the two older bits, and a product adds them there.
    const Shorts pair = (Shorts)(lane % 4 * 0x00020002 + 0x00010000);
    const Shorts skew = (Shorts)(part_skews(2 * bits) * 0x10001);
    const unsigned short k = bits, one = 1, both = one + (one << k);
    for (unsigned short odd = 0; odd < 2; ++odd) {
      const Shorts window = (pair * 2 + odd) * k + 15 + skew, older = window - k - k;
      const Shorts ends = Shorts{} + both;
      parts_[odd] = {(Ints)((window >> 3) * 0x0101 + 0x0100), (Ints)((older >> 3) * 0x0101 + 0x0100),
                     (Shorts{} + one) << (15 - (window & 7) - k), ends << (older & 7),
                     ends << (15 - (older & 7) - k)};
    }
#endif
  }

  INLINE Ints operator()(const u8* from, bool starts_row) const {
    const u8* const levels = kWindowLevels.of[bits_];
#if defined(__AVX512VBMI__)
    const __mmask64 inside = starts_row ? ~(bits_ == 1 ? 0x103ull : 3ull) : ~0ull;
    const __m512i near = _mm512_maskz_permutexvar_epi8(inside, (__m512i)bytes_, load<__m512i>(from - 2));
    const __m512i sums = near ^ _mm512_sllv_epi64(near, _mm512_set1_epi64(bits_));
    const Ints older = (Ints)_mm512_multishift_epi64_epi8((__m512i)(windows_ - 0x02020202 * bits_), sums);
    const Ints windows = (Ints)_mm512_multishift_epi64_epi8((__m512i)windows_, near);
    return look_up_bytes(levels, 2 << bits_, windows ^ (older & 0x01010101 << bits_));
#else
    Shorts raised[2];
    raise_windows(from, starts_row, raised);
    const Shorts windows = raised[0] >> (15 - bits_) | (raised[1] >> (7 - bits_) & 0xff00);
    return look_up_bytes(levels, 2 << bits_, (Ints)windows);
#endif
  }

#if defined(EMBPACK_LOOK_UP_SHORTS)
  // The same in 16 bits each: the even columns, and the odd ones.
  INLINE void as_shorts(const u8* from, bool starts_row, Ints (&levels)[2]) const {
    Shorts raised[2];
    raise_windows(from, starts_row, raised);
    UNROLL for (int odd = 0; odd < 2; ++odd)
      levels[odd] = look_up_shorts(kWindowLevels.as_shorts[bits_], 2 << bits_, raised[odd] >> (15 - bits_));
  }
#endif

 private:
  int bits_;
#if defined(__AVX512VBMI__)
  Ints bytes_, windows_;
#else
  struct Part {
    Ints bytes, older_bytes;
    Shorts raise, older_bits, add_older;
  } parts_[2];

  INLINE void raise_windows(const u8* from, bool starts_row, Shorts (&raised)[2]) const {
    Ints near = load_parts(from - 2, 2 * bits_);
    if (starts_row) near &= lane_numbers() == 0 ? Ints{} + ~0xffff : Ints{} - 1;
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Part& part = parts_[odd];
      const Shorts sum = ((Shorts)shuffle_bytes(near, part.older_bytes) & part.older_bits) * part.add_older;
      raised[odd] = (Shorts)shuffle_bytes(near, part.bytes) * part.raise ^ (sum & 0x8000);
    }
  }
#endif
};
