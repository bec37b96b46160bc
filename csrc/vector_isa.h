// The few operations that differ between instruction sets. vector.h includes this.
//
//   fma(a, b, c)            a * b + c
//   min, max                as vector.h's, which GCC turns into two instructions beside a constant
//   widen_bytes(p)          kLanes bytes, one to a lane
//   widen_shorts(p)         kLanes 16-bit values, one to a lane
//   from_halves, to_halves  float16 bits and floats
//   permute(v, index)       v[index % kLanes] in each lane
//   shuffle_bytes(v, from)  the same for bytes, within each 16
//   repeat<n>(p)            n bytes, repeated to fill a vector
//   load_parts(p, stride)   each 16 bytes of the vector from `stride` bytes further on, rounded
//                           down to kPartAlignment
//   dot_shorts, dot_bytes   sums[i] + the products of lane i's two shorts or four bytes
//   dot_pairs               the products of each two bytes, added in 16 bits
#pragma once

#if defined(EMBPACK_AVX512)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints widen_bytes(const u8* p) { return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(p)); }
INLINE Ints widen_shorts(const u8* p) { return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
INLINE Floats from_halves(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_halves(Floats v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats permute(Floats v, Ints index) { return _mm512_permutexvar_ps((__m512i)index, v); }
INLINE Ints shuffle_bytes(Ints v, Ints from) {
  return (Ints)_mm512_shuffle_epi8((__m512i)v, (__m512i)from);
}
template <int Bytes>
INLINE Ints repeat(const u8* p) {
  if constexpr (Bytes == 32) return (Ints)_mm512_broadcast_i64x4(load<__m256i>(p));
  if constexpr (Bytes == 16) return (Ints)_mm512_broadcast_i32x4(load<__m128i>(p));
  return (Ints)_mm512_set1_epi64(load<i64>(p));
}
constexpr int kPartAlignment = 4;
INLINE Ints load_parts(const u8* p, int stride) {
  const Ints lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Ints)permute(load<Floats>(p), (lane >> 2) * stride / 4 + (lane & 3));
}
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
INLINE Shorts dot_pairs(Ints codes, Ints signed_bytes) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)signed_bytes);
}
#if defined(EMBPACK_DOT_BYTES)
INLINE Ints dot_bytes(Ints sums, Ints codes, Ints signed_bytes) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)signed_bytes);
}
#endif

#elif defined(EMBPACK_AVX2)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints widen_bytes(const u8* p) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
INLINE Ints widen_shorts(const u8* p) { return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
INLINE Floats from_halves(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves to_halves(Floats v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats permute(Floats v, Ints index) { return _mm256_permutevar8x32_ps(v, (__m256i)index); }
INLINE Ints shuffle_bytes(Ints v, Ints from) {
  return (Ints)_mm256_shuffle_epi8((__m256i)v, (__m256i)from);
}
template <int Bytes>
INLINE Ints repeat(const u8* p) {
  if constexpr (Bytes == 16) return (Ints)_mm256_broadcastsi128_si256(load<__m128i>(p));
  if constexpr (Bytes == 8) return (Ints)_mm256_set1_epi64x(load<i64>(p));
  return (Ints)_mm256_set1_epi32(load<int>(p));
}
constexpr int kPartAlignment = 1;
INLINE Ints load_parts(const u8* p, int stride) {
  return (Ints)_mm256_set_m128i(load<__m128i>(p + stride), load<__m128i>(p));
}
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINE Shorts dot_pairs(Ints codes, Ints signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)signed_bytes);
}

#else  // 16-byte vectors: NEON, or whatever the compiler makes of plain code

template <int Bytes>
INLINE Ints repeat(const u8* p) {
  if constexpr (Bytes == 16) return load<Ints>(p);
  const int first = load<int>(p), second = Bytes == 8 ? load<int>(p + 4) : first;
  return Ints{first, second, first, second};
}
constexpr int kPartAlignment = 1;
INLINE Ints load_parts(const u8* p, int) { return load<Ints>(p); }
INLINE Ints widen_shorts(const u8* p) { return __builtin_convertvector(load<Halves>(p), Ints); }

#if defined(EMBPACK_NEON)

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Ints widen_bytes(const u8* p) { return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(p)))); }
INLINE Floats from_halves(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_halves(Floats v) { return (Halves)vcvt_f16_f32((float32x4_t)v); }
INLINE Ints shuffle_bytes(Ints v, Ints from) {
  return (Ints)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)from);
}
INLINE Floats permute(Floats v, Ints index) {
  return (Floats)shuffle_bytes((Ints)v, (index & 3) * 0x04040404 + 0x03020100);
}
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sums + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#if defined(EMBPACK_DOT_BYTES)
#define EMBPACK_SIGNED_CODES  // this instruction takes both sides as signed
INLINE Ints dot_bytes(Ints sums, Ints codes, Ints signed_bytes) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)signed_bytes);
}
#endif

#else

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints widen_bytes(const u8* p) { return Ints{p[0], p[1], p[2], p[3]}; }
INLINE Floats permute(Floats v, Ints index) {
  return Floats{v[index[0] & 3], v[index[1] & 3], v[index[2] & 3], v[index[3] & 3]};
}
INLINE Ints shuffle_bytes(Ints v, Ints from) {
  u8 source[16], picked[16];
  store(source, v);
  store(picked, from);
  for (u8& byte : picked) byte = source[byte & 15];
  return load<Ints>(picked);
}
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  auto low = [](Ints v) { return (Ints)((Words)v << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
}
INLINE Floats from_halves(Halves h) {
  const Words bits = __builtin_convertvector(h, Words), magnitude = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words normal = (magnitude << 13) + (magnitude < 0x7c00 ? Words{} + (112 << 23) : Words{} + (224 << 23));
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
INLINE Halves to_halves(Floats v) {
  const Words bits = (Words)v & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  const Words subnormal = (Words)((Floats)bits + 0.5f) & 0x7ff;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words special = bits > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = bits < 113 << 23 ? subnormal : bits < 143 << 23 ? normal : special;
  return __builtin_convertvector(half | ((Words)v >> 16 & 0x8000), Halves);
}

#endif
#endif

// table[index] for each byte, which is below `entries`. With VBMI its higher bits are ignored, as
// long as the entries repeat to fill the table's 128 bytes.
INLINE Ints look_up_bytes(const u8* table, int entries, Ints index) {
#if defined(__AVX512VBMI__)
  if (entries <= 64) return (Ints)_mm512_permutexvar_epi8((__m512i)index, load<__m512i>(table));
  return (Ints)_mm512_permutex2var_epi8(load<__m512i>(table), (__m512i)index, load<__m512i>(table + 64));
#elif defined(EMBPACK_NEON)
  const uint8x16_t at = (uint8x16_t)index;
  if (entries <= 16) return (Ints)vqtbl1q_u8(vld1q_u8(table), at);
  if (entries <= 32) return (Ints)vqtbl2q_u8(vld1q_u8_x2(table), at);
  const uint8x16_t low = vqtbl4q_u8(vld1q_u8_x4(table), at);
  return (Ints)(entries <= 64 ? low : vqtbx4q_u8(low, vld1q_u8_x4(table + 64), at ^ 64));
#elif defined(EMBPACK_AVX512) || defined(EMBPACK_AVX2)
  Chars found = (Chars)shuffle_bytes(repeat<16>(table), index);
  UNROLL for (int first = 16; first < 128; first += 16) {
    if (first >= entries) break;
    found = (Chars)index > (signed char)(first - 1) ? (Chars)shuffle_bytes(repeat<16>(table + first), index) : found;
  }
  return (Ints)found;
#else
  Chars found = (Chars)index;
  for (int byte = 0; byte < kStepCodes; ++byte) found[byte] = table[found[byte] & (entries - 1)];
  return (Ints)found;
#endif
}

#if defined(EMBPACK_AVX512) && !defined(__AVX512VBMI__)
#define EMBPACK_LOOK_UP_SHORTS  // here that takes fewer instructions than look_up_bytes
INLINE Ints look_up_shorts(const unsigned short* table, int entries, Shorts index) {
  const __m512i at = (__m512i)index;
  if (entries <= 32) return (Ints)_mm512_permutexvar_epi16(at, load<__m512i>(table));
  const Shorts low = (Shorts)_mm512_permutex2var_epi16(load<__m512i>(table), at, load<__m512i>(table + 32));
  if (entries <= 64) return (Ints)low;
  const Shorts high = (Shorts)_mm512_permutex2var_epi16(load<__m512i>(table + 64), at, load<__m512i>(table + 96));
  return (Ints)(index < 64 ? low : high);
}
#endif
