// The SIMD layer: the compiler's vector types at the instruction set's own width.
// Every kernel header is part of kernels.cpp, inside its private namespace.
#pragma once

#if defined(EMBPACK_AVX512)
constexpr int kLanes = 16;
#elif defined(EMBPACK_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kStepCodes = 4 * kLanes;  // a vector of bytes

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Chars = signed char __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Words = unsigned __attribute__((vector_size(4 * kLanes)));
using Shorts = unsigned short __attribute__((vector_size(4 * kLanes)));
using Halves = unsigned short __attribute__((vector_size(2 * kLanes)));

#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

#include "vector_isa.h"

template <class T>
INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T>
INLINE T max(T a, T b) { return a > b ? a : b; }

// Loads once. The compiler would rather fold the load into each use, and most cross a cache line.
INLINE Words load_once(const u8* from) {
  Words v = load<Words>(from);
#if defined(EMBPACK_AVX512) || defined(EMBPACK_AVX2)
  asm("" : "+v"(v));
#endif
  return v;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats abs(Floats v) { return (Floats)((Ints)v & 0x7fffffff); }
// To the nearest whole number, ties to even, for magnitudes under 2^22.
INLINE Floats nearest(Floats v) { return v + 0x1.8p23f - 0x1.8p23f; }

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) { return Ints{Lane...}; }
using Lanes = std::make_integer_sequence<int, kLanes>;
INLINE Ints lane_numbers() { return lane_numbers(Lanes{}); }

// For each lane of load_parts: how many bits into its 16 bytes its part begins.
INLINE Ints part_skews(int stride) { return lane_numbers() / 4 * stride % kPartAlignment * 8; }

// Lane i of the result is lane Pick(i) of a followed by b.
template <auto Pick, int... Lane>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick(Lane)...});
#endif
}
template <auto Pick>
INLINE Floats shuffle(Floats a, Floats b) { return shuffle<Pick>(a, b, Lanes{}); }

template <int Half>
constexpr int zipped(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
template <int Parity>
constexpr int unzipped(int i) { return 2 * i + Parity; }
template <int Distance>
constexpr int partner(int i) { return i ^ Distance; }
template <int Distance, int Side>
constexpr int exchanged(int i) { return (i & ~Distance) + Side * Distance + (i & Distance ? kLanes : 0); }

// a0 b0 a1 b1 ..., over both.
INLINE void zip(Floats& a, Floats& b) {
  const Floats low = shuffle<zipped<0>>(a, b);
  b = shuffle<zipped<1>>(a, b);
  a = low;
}

template <int Distance = 1>
INLINE void transpose(Floats* rows) {
  if constexpr (Distance < kLanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      const Floats a = rows[i], b = rows[i + Distance];
      rows[i] = shuffle<exchanged<Distance, 0>>(a, b);
      rows[i + Distance] = shuffle<exchanged<Distance, 1>>(a, b);
    }
    transpose<2 * Distance>(rows);
  }
}

// Lane i of the result combines all lanes of rows[i], for kLanes rows.
template <int Count = kLanes, class Combine>
INLINE Floats reduce_rows(const Floats* rows, Combine combine) {
  if constexpr (Count == 1) {
    return rows[0];
  } else {
    constexpr int half = Count / 2;
    const Floats a = reduce_rows<half>(rows, combine), b = reduce_rows<half>(rows + half, combine);
    return combine(shuffle<exchanged<half, 0>>(a, b), shuffle<exchanged<half, 1>>(a, b));
  }
}

// All lanes combined, in every lane.
template <int Distance = kLanes / 2, class Combine>
INLINE Floats reduce(Floats v, Combine combine) {
  v = combine(v, shuffle<partner<Distance>>(v, v));
  if constexpr (Distance > 1) return reduce<Distance / 2>(v, combine);
  return v;
}

constexpr auto add = [](Floats a, Floats b) { return a + b; };
// For magnitudes. Compared as integers, NaN is the greatest and so is never lost.
constexpr auto greater = [](Floats a, Floats b) { return (Floats)max((Ints)a, (Ints)b); };

INLINE bool any(Ints v) {
  return ((Ints)reduce((Floats)v, [](Floats a, Floats b) { return (Floats)((Ints)a | (Ints)b); }))[0];
}

// Reads `count` floats; the other lanes are zero.
INLINE Floats load_floats(const void* from, i64 count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats v{};
  std::memcpy(&v, from, 4 * count);
  return v;
}

INLINE Floats load_as_floats(const u8* from, Type type) {
  if (type == Type::f16) return from_halves(load<Halves>(from));
  return type == Type::f32 ? load<Floats>(from) : (Floats)((Words)widen_shorts(from) << 16);
}

INLINE Floats from_low_bits(Words bits, Type type) {
  if (type == Type::f16) return from_halves(__builtin_convertvector(bits, Halves));
  return (Floats)(type == Type::f32 ? bits : bits << 16);
}

INLINE Halves narrow(Floats v, Type type) {
  if (type == Type::f16) return to_halves(v);
  const Words bits = (Words)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Words{} + 0x7fc0, Halves);
}

// Writes the first `count` lanes to out[at], in the output's type.
INLINE void write(const Array& out, i64 at, Floats v, i64 count) {
  auto put = [count](u8* to, auto values) __attribute__((always_inline)) {
    if (count >= kLanes) return store(to, values);
    const auto spilled = values;
    std::memcpy(to, &spilled, sizeof values / kLanes * count);
  };
  if (out.type == Type::f32) return put(out.data + 4 * at, v);
  put(out.data + 2 * at, narrow(v, out.type));
}

// Zeroed, aligned room for `width` floats, padded to whole vectors.
struct Row : Buffer {
  explicit Row(i64 width) : Buffer(4 * round_up(width, 16)) {}
  INLINE operator float*() const { return as<float>(); }
};

// Runs task(begin, end) over [0, count), `grain` at a time. True if every call returned true.
template <class Task>
bool parallel(i64 count, i64 grain, int threads, const Task& task) {
  grain = max<i64>(grain, 1);
  const auto run = [&](i64 index) { return task(index * grain, min(count, (index + 1) * grain)); };
  const auto call = [](const void* context, i64 index) {
    return (*static_cast<decltype(&run)>(context))(index);
  };
  return run_tasks(ceil_div(count, grain), threads, call, &run);
}

// A grain that gives each thread a few tasks, within bounds.
INLINE i64 grain_for(i64 count, int threads, i64 least, i64 most) {
  return max(least, min(most, ceil_div(count, threads > 1 ? 4 * i64{threads} : 1)));
}
