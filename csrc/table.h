// What the kernels are handed: typed arrays and tables whose sizes have been checked.
// This header is compiled for every instruction set, so its inline code must always be inlined:
// the linker would otherwise keep one set's copy for all.
#pragma once

#include <cstdint>
#include <cstring>

#ifndef INLINE  // the build for the sanitizers does without, and compiles several times faster
#define INLINE inline __attribute__((always_inline))
#endif
#define NOINLINE __attribute__((noinline))  // a hot loop keeps the registers to itself

namespace embpack {

using u8 = std::uint8_t;
using i64 = std::int64_t;
using u64 = std::uint64_t;

enum class Type { absent, u8, i32, i64, f16, bf16, f32 };
enum class Grid { offset, zero_point, symmetric, centered };
enum class Mode { sum, mean, max };
enum class Metric { dot, cosine, l2 };
enum TransformVector { kMean, kGain, kSigns, kTransformVectors };

constexpr int kMaxWidth = 1 << 20;
constexpr int kTiers = 8;
constexpr int kTierBits[kTiers] = {0, 1, 2, 3, 4, 5, 6, 8};
constexpr int kPlaceBits = 13;  // of a map entry; the rest is the tier
constexpr int kMostTrellisBits = 6;
constexpr int kLevelZero = 128;  // trellis levels unpack to unsigned bytes
constexpr int kSlack = 64;      // how far a vector load may reach past a row's end

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE int size_of(Type float_type) { return float_type == Type::f32 ? 4 : 2; }

// A contiguous array. It may be unaligned.
struct Array {
  u8* data = nullptr;
  i64 size = 0;
  Type type = Type::absent;

  INLINE explicit operator bool() const { return type != Type::absent; }
  INLINE i64 index(i64 at) const {
    return type == Type::i64 ? load<i64>(data + at * 8) : load<std::int32_t>(data + at * 4);
  }
};

// Owned memory, aligned for any vector and followed by kSlack spare bytes.
class Buffer {
 public:
  enum Fill { zeroed, uninitialized };
  explicit Buffer(i64 bytes = 0, Fill fill = zeroed);
  Buffer(Buffer&&) noexcept;
  Buffer& operator=(Buffer&&) noexcept;
  ~Buffer();
  template <class T>
  INLINE T* as() const {
    return reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(memory_) + 63) & ~u64{63});
  }

 private:
  void* memory_;
};

// One packed row: codes, a scale for each group, then offsets or zero points.
struct Layout {
  Layout() = default;
  Layout(int bits, int group, Grid grid, Type scale_type, int width, bool trellis = false);

  int bits, group, groups, width, code_bytes, offsets_at, row_bytes;
  Grid grid;
  Type scale_type;
  bool trellis;
  float zero;  // the unpacked code that means zero, where the grid implies one
};

// A packed table has one layout, at index 0. An adaptive one has a layout for each tier.
struct Format {
  explicit Format(const Layout& packed);
  Format(int width, const i64 (&tier_rows)[kTiers], Type scale_type, bool trellis, bool lean, bool has_mean);

  // The same rows, with a byte for each of a trellis's levels. Many CPUs read that several times faster.
  Format unpacked() const;

  INLINE bool stores(int tier) const { return adaptive ? tier > 0 && tier_rows[tier] > 0 : tier == 0; }

  bool adaptive, lean = false, has_mean = false;
  int width;
  Layout layouts[kTiers] = {};
  i64 tier_rows[kTiers] = {};
};

// A format over bytes that have the size it implies. Their content is still not trusted.
struct Table {
  Table(const Format& format, Array bytes);

  // The same row, at an address from which kSlack more bytes can be read.
  // Before an adaptive row there are always two more.
  INLINE const u8* readable(const u8* row) const {
    return row < tail_from ? row : tail + (row - tail_from);
  }
  INLINE const u8* row(int tier, i64 slot) const {
    return readable(tiers[tier] + slot * format.layouts[tier].row_bytes);
  }
  // Aligned, and padded with zeros.
  INLINE const float* transform(TransformVector vector) const {
    return transform_copy.as<float>() + vector * round_up(format.width, 16);
  }

  const Format& format;
  i64 rows;
  const u8 *tiers[kTiers] = {}, *starts = nullptr, *map = nullptr;
  const u8 *tail_from, *tail;  // the table's last rows, and a padded copy of them
  const u8 *zeros, *padding;   // two rows of zeros; the second marks a padding id
  Buffer spare_rows, transform_copy, starts_copy;
};

// Narrows a table to rows [begin, end). An adaptive table's must be whole blocks of its map, and
// `own`, the format that the table was made with, gets their counts.
void keep_rows(Table& table, Format& own, i64 begin, i64 end);

}  // namespace embpack
