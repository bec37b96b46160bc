// A search's first scan of 2 and 4-bit rows with AVX2, which looks bytes up faster than it multiplies them.
//
// A query has a table for each two columns, with their product with all 16 pairs of codes. Rows are
// transposed, one to a byte, so that one shuffle serves 32 of them. This is the fast scan of André,
// Kermarrec and Le Scouarnec (2015). Entries have 6 bits, so four add up in a byte.
// A 4-bit code is such a pair, whose second column counts four times the first. A row then has twice
// as many entries to round, so they have 7 bits.
#pragma once

constexpr int kTileRows = sizeof(Ints);

// A tile is its rows' scales and offsets, and then a vector for each byte of their codes. The even
// bytes of a vector are the first 16 rows, and the odd ones the others.
constexpr int kTileTerms = kTileRows / kLanes * sizeof(Affine);
INLINE i64 tile_bytes(const Layout& layout) { return kTileTerms + round_up(layout.code_bytes, 2) * kTileRows; }

// Wider rows would overflow the 16-bit sums.
INLINE bool suits_pairs(const Format& format) {
  const Layout& layout = format.layouts[0];
  return !format.adaptive && layout.groups == 1 && layout.width <= (layout.bits == 2 ? 2048 : layout.bits == 4 ? 512 : 0);
}

class Interleaver {
 public:
  explicit Interleaver(const Layout& layout)
      : layout_(layout), tile_(tile_bytes(layout) + 16 * kTileRows, Buffer::uninitialized), spare_(kTileRows * layout.row_bytes) {}

  // The tile of the rows from `first` on, until the next call.
  NOINLINE const u8* operator()(const Table& table, i64 first) const {
    const i64 stride = layout_.row_bytes, scale_at = layout_.code_bytes, offset_at = layout_.offsets_at;
    const u8* rows = table.tiers[0] + first * stride;
    if (first + kTileRows > table.rows || (kTileRows - 1) * stride >= table.tail_from - rows)
      rows = (const u8*)std::memcpy(spare_.as<u8>(), rows, min<i64>(kTileRows, table.rows - first) * stride);
    unsigned scales[kTileRows], offsets[kTileRows];
    for (int r = 0; r < kTileRows; ++r) scales[r] = load<unsigned>(rows + r * stride + scale_at);
    for (int r = 0; r < kTileRows; ++r) offsets[r] = offset_at < stride ? load<unsigned>(rows + r * stride + offset_at) : 0;
    Ints* const bytes = reinterpret_cast<Ints*>(tile_.as<u8>() + kTileTerms);
    for (int at = 0, end = layout_.code_bytes; at < end; at += 16) {
      UNROLL for (int line = 0; line < 16 * kTileRows; line += 64) prefetch(rows, (2 * stride + at) * kTileRows + line);
      __m256i halves[2][8];  // of eight rows each, which the registers can hold
      UNROLL for (int half = 0; half < 2; ++half) {
        __m256i(&v)[8] = halves[half];
        UNROLL for (int i = 0; i < 8; ++i)
          v[i] = (__m256i)load_parts(rows + (i % 2 * 16 + half * 4 + i / 2) * stride + at, 8 * stride);
        UNROLL for (int stage = 0; stage < 3; ++stage) {
          const __m256i was[8] = {v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]};
          UNROLL for (int i = 0; i < 4; ++i)
            v[2 * i] = _mm256_unpacklo_epi8(was[i], was[i + 4]), v[2 * i + 1] = _mm256_unpackhi_epi8(was[i], was[i + 4]);
        }
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        bytes[at + 2 * i] = (Ints)_mm256_unpacklo_epi64(halves[0][i], halves[1][i]);
        bytes[at + 2 * i + 1] = (Ints)_mm256_unpackhi_epi64(halves[0][i], halves[1][i]);
      }
    }
    for (int r = 0; r < kTileRows; r += kLanes) tile_.as<Affine>()[r / kLanes] = affine_of_rows(layout_, scales + r, offsets + r);
    return tile_.as<u8>();
  }

 private:
  const Layout& layout_;
  const Buffer tile_, spare_;  // the second is for the last rows, past which nothing may be read
};

i64 interleave(const Table& table, u8* out) {
  if (!suits_pairs(table.format)) return 0;
  const i64 size = tile_bytes(table.format.layouts[0]), tiles = ceil_div(table.rows, kTileRows);
  const Interleaver tile_of(table.format.layouts[0]);
  for (i64 tile = 0; out && tile < tiles; ++tile) std::memcpy(out + tile * size, tile_of(table, tile * kTileRows), size);
  return tiles * size;
}

class PairTables {
 public:
  PairTables(const Layout& layout, Array x)
      : layout_(layout), queries_(x.size / layout.width), bytes_(round_up(layout.code_bytes, 16)),
        tables_(32 * bytes_ * queries_), terms_(sizeof(Terms) * queries_) {
    const Row values(4 * bytes_);
    for (i64 query = 0; query < queries_; ++query) {
      for (int at = 0; at < layout.width; at += kLanes) store(values + at, read(x, query * layout.width + at, layout.width - at));
      Terms& terms = terms_.as<Terms>()[query] = {0x1p-100f, 0, 0};
      for (int at = 0; at < layout.width; ++at) terms.sum += values[at];
      for (int at = layout.width; layout.bits == 4 && at--;) values[2 * at + 1] = 4 * values[at], values[2 * at] = values[at];
      for (const float* v = values; v < values + 4 * bytes_; v += 2)
        terms.step = max(terms.step, (__builtin_fabsf(v[0]) + __builtin_fabsf(v[1])) * (3.f / (layout.bits == 4 ? 127 : 63)));
      u8* entry = tables_.as<u8>() + 32 * bytes_ * query;
      for (const float* v = values; v < values + 4 * bytes_; v += 2) {
        const float least = 3 * (min(v[0], 0.f) + min(v[1], 0.f));
        terms.least += least;
        for (int first = 0; first < 16; first += kLanes) {
          const Ints pair = lane_numbers() + first;
          const Floats product = to_floats(pair & 3) * v[0] + to_floats(pair >> 2) * v[1];
          const Ints rounded = (Ints)((product - least) * (1 / terms.step) + 0x1.8p23f);
          UNROLL for (int lane = 0; lane < kLanes; ++lane) *entry++ = rounded[lane];
        }
      }
    }
  }

  // Writes [queries, rows], for a run that begins at row `start` of the table that `copy` is of, if any.
  void multiply(const Table& run, Array copy, i64 start, float* out) const {
    const Interleaver tile_of(layout_);
    for (i64 first = 0; first < run.rows; first += kTileRows) {
      const u8* const tile = copy ? copy.data + (start + first) / kTileRows * tile_bytes(layout_) : tile_of(run, first);
      i64 query = 0;
      for (; layout_.bits == 4 && query < queries_; ++query) look_up<1, 2>(tile, query, run.rows, first, out);
      for (; query + 4 <= queries_; query += 4) look_up<4, 4>(tile, query, run.rows, first, out);
      for (; query < queries_; ++query) look_up<1, 4>(tile, query, run.rows, first, out);
    }
  }

 private:
  // A product with the codes is step * (the sum of the entries) + least.
  struct Terms {
    float step, least, sum;
  };

  template <int Queries, int InByte>
  NOINLINE void look_up(const u8* tile, i64 query, i64 rows, i64 first, float* out) const {
    const i64 stride = 32 * bytes_;
    const u8* tables = tables_.as<u8>() + stride * query;
    Shorts both[Queries] = {}, odd[Queries] = {};
    for (const u8 *bytes = tile + kTileTerms, *end = tile + tile_bytes(layout_); bytes < end; bytes += 2 * kTileRows, tables += 64) {
      prefetch_stream(bytes);
      Ints pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = (Ints)(load<Words>(bytes + i / 2 * kTileRows) >> i % 2 * 4 & 0x0f0f0f0f);
      UNROLL for (int q = 0; q < Queries; ++q)
        UNROLL for (int from = 0; from < 4; from += InByte) {
          Shorts sum{};
          UNROLL for (int i = from; i < from + InByte; ++i) sum += (Shorts)shuffle_bytes(repeat<16>(tables + q * stride + 16 * i), pairs[i]);
          both[q] += sum, odd[q] += sum >> 8;
        }
    }
    UNROLL for (int q = 0; q < Queries; ++q) {
      const Shorts sums[2] = {both[q] - (odd[q] << 8), odd[q]};
      const Terms terms = terms_.as<Terms>()[query + q];
      const Array to{reinterpret_cast<u8*>(out + (query + q) * rows + first), 0, Type::f32};
      UNROLL for (int r = 0; r < kTileRows; r += kLanes) {
        const Floats codes = fma(to_floats(widen_shorts((const u8*)sums + 2 * r)), splat(terms.step), splat(terms.least));
        const Affine affine = load<Affine>(tile + r / kLanes * sizeof(Affine));
        if (first + r < rows) write(to, r, fma(codes, affine.scale, affine.offset * terms.sum), rows - first - r);
      }
    }
  }

  const Layout& layout_;
  const i64 queries_;
  const int bytes_;  // of a row's codes, padded with columns whose tables are zeros
  const Buffer tables_, terms_;
};
