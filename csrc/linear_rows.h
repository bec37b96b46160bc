// Linear for a few tokens: each row is multiplied as it lies in memory, and read once.
#pragma once

// The cheapest way to get a vector or two of codes from a row. It may reorder them; the
// activations are put in the same order.
template <int Bits, bool Grouped, bool Trellis>
struct Step {
  // Both nibbles of a full vector of bytes: two vectors for each conversion and scaling.
  static constexpr bool kNibbles = Grouped && Bits == 4;
  static constexpr int kVectors = kNibbles ? 2 : 1;
  static constexpr int kCodes = kVectors * kStepCodes, kBytes = kCodes * Bits / 8;
  // The bytes repeated across the vector, each copy shifted to another of their codes.
  static constexpr bool kRepeated = !Grouped && !Trellis && Bits < 8 && 8 % Bits == 0 && kBytes >= 4;

  static constexpr int column(int position) {
    return kNibbles || kRepeated ? position % kBytes * (8 / Bits) + position / kBytes : position;
  }

  INLINE void unpack(const u8* from, bool starts_row, Codes (&codes)[kVectors]) const {
    constexpr unsigned mask = ((1 << Bits) - 1) * 0x01010101u;
    if constexpr (kNibbles) {
      const Words bytes = load_once(from);
      codes[0] = codes_of_bytes((Ints)(bytes & mask));
      codes[1] = codes_of_bytes((Ints)(bytes >> 4 & mask));
    } else if constexpr (kRepeated) {
      const Words shifts = (Words)(lane_numbers() / (kBytes / 4) * Bits);
      codes[0] = codes_of_bytes((Ints)((Words)repeat<kBytes>(from) >> shifts & mask));
    } else {
      codes[0] = in_order(from, starts_row);
    }
  }

  Unpacker in_order{Bits, Trellis};
};

// One token, made ready for the rows of one tier.
struct RowProduct {
  void (*dot)(const RowProduct&, const u8* const* starts, int count, Floats* totals) = nullptr;
  const Table* table;
  int tier;
  const float* group_sums;
  float step, shift;
  Ints* words;        // the activations: the two words of each vector of codes, in turn
  Ints* lane_groups;  // for each step of a block of kLanes groups, each lane's group
  Buffer memory;
};

constexpr int kRowsAtOnce = 4;  // they share the loads of the activations
constexpr int kPrefetchBytes = 2048;

// Multiplies `count` consecutive rows from each of `starts`. The lanes of totals[r * kLanes + i]
// add up to the result of row i from start r.
// Usual promises is_usual(layout), which saves the branches on the scale type and the grid.
template <int Bits, bool Grouped, bool Trellis, bool Usual>
NOINLINE void dot_rows(const RowProduct& product, const u8* const* starts, int count, Floats* totals) {
  using S = Step<Bits, Grouped, Trellis>;
  const S reader;
  Layout layout = product.table->format.layouts[product.tier];
  if (Usual) layout.scale_type = Type::f16, layout.grid = Grid::centered;
  if (!Grouped) layout.groups = 1;
  const i64 bytes = round_up(layout.code_bytes, S::kBytes);
  const i64 block_bytes = Grouped ? kLanes * layout.group / S::kCodes * S::kBytes : kMostSteps * S::kBytes;
  const u8* rows[kRowsAtOnce];
  UNROLL for (int r = 0; r < kRowsAtOnce; ++r) rows[r] = starts[r];
  for (const Floats* const end = totals + count; totals < end; ++totals) {
    Floats results[kRowsAtOnce] = {};
    const Ints* words = product.words;
    int group = 0;
    i64 at = 0;
    do {
      Floats scales[kRowsAtOnce];
      UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
        const Affine affine = load_affine(layout, rows[r], group);
        if (Grouped || at == 0)
          results[r] = fma(affine.offset, load<Floats>(product.group_sums + group), results[r]);
        scales[r] = affine.scale;
      }
      const Ints* lane_groups = product.lane_groups;
      const i64 block_end = min(bytes, at + block_bytes);
      Sum sums[kRowsAtOnce];
      do {
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
          prefetch(rows[r] + at, kPrefetchBytes);
          Codes codes[S::kVectors];
          reader.unpack(rows[r] + at, at == 0, codes);
          if constexpr (Grouped)
            results[r] = fma(Sum::of(codes, words), permute(scales[r], *lane_groups), results[r]);
          else
            sums[r].add(codes[0], words[0], words[1]);
        }
        words += 2 * S::kVectors, lane_groups += Grouped;
      } while ((at += S::kBytes) < block_end);
      UNROLL for (int r = 0; r < kRowsAtOnce * !Grouped; ++r)
        results[r] = fma(sums[r].total(), splat(scales[r][0]), results[r]);
      if (Grouped) group += kLanes;
    } while (at < bytes);
    UNROLL for (int r = 0; r < kRowsAtOnce; ++r) totals[r * kLanes] = results[r], rows[r] += layout.row_bytes;
  }
}

// Writes the results of rows [begin, end) of the tier to `out`, padded to whole vectors.
void multiply_rows(const RowProduct& product, i64 begin, i64 end, float* out) {
  const Table& table = *product.table;
  // The rows of one pass lie far apart: the memory system serves several streams faster than one.
  const i64 part = round_up(ceil_div(end - begin, kRowsAtOnce), kLanes);
  const i64 in_place = (table.tail_from - table.tiers[product.tier]) / table.format.layouts[product.tier].row_bytes;
  for (i64 first = begin; first < begin + part; first += kLanes) {
    Floats totals[kRowsAtOnce][kLanes];
    // Rows that are missing or were copied to the table's tail are found one by one.
    const int count = first + (kRowsAtOnce - 1) * part + kLanes <= min(end, in_place) ? kLanes : 1;
    for (int lane = 0; lane < kLanes; lane += count) {
      const u8* starts[kRowsAtOnce];
      UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
        starts[r] = table.row(product.tier, min(first + r * part + lane, end - 1));
      product.dot(product, starts, count, totals[0] + lane);
    }
    for (int r = 0; r < kRowsAtOnce && first + r * part < end; ++r)
      store(out + (first - begin) + r * part,
            fma(reduce_rows(totals[r], add), splat(product.step), splat(product.shift)));
  }
}

template <int Bits, bool Grouped, bool Trellis>
void prepare_product(RowProduct& product, const Activations& x, i64 token) {
  using S = Step<Bits, Grouped, Trellis>;
  const Layout& layout = product.table->format.layouts[product.tier];
  const i64 columns = x.columns;
  const int block_steps = Grouped ? min<i64>(columns, kLanes * layout.group) / S::kCodes : 0;
  product.memory = Buffer(2 * columns + block_steps * sizeof(Ints), Buffer::uninitialized);
  product.words = product.memory.as<Ints>();
  product.lane_groups = product.words + 2 * columns / kStepCodes;
  for (i64 start = 0; start < columns; start += S::kCodes) {
    const short* const values = x.values(token) + start;
    short ordered[S::kCodes];
    for (int at = 0; at < S::kCodes; ++at) ordered[at] = values[S::column(at)];
    for (int v = 0; v < S::kVectors; ++v) {
      u8* const words = reinterpret_cast<u8*>(product.words + 2 * (start / kStepCodes + v));
      split(ordered + v * kStepCodes, kStepCodes, words, words + sizeof(Ints));
    }
  }
  product.dot = is_usual(layout) ? dot_rows<Bits, Grouped, Trellis, true> : dot_rows<Bits, Grouped, Trellis, false>;
  for (int step = 0; step < block_steps; ++step)
    product.lane_groups[step] = (step * S::kCodes + lane_numbers() * S::column(4)) / layout.group;
}

template <int Tier = 1>
void prepare_product(RowProduct& product, const Layout& layout, const Activations& x, i64 token) {
  constexpr int bits = kTierBits[Tier];
  if (layout.bits == bits && layout.trellis)
    prepare_product<bits, false, bits <= kMostTrellisBits>(product, x, token);
  else if (layout.bits == bits)
    (layout.groups > 1 ? prepare_product<bits, true, false> : prepare_product<bits, false, false>)(product, x, token);
  else if constexpr (Tier + 1 < kTiers)
    prepare_product<Tier + 1>(product, layout, x, token);
}

constexpr int kFewTokens = 4;
constexpr int kChunkRows = 2048;

struct RowProducts {
  RowProducts(const LinearCall& call, int tokens) : x(call.table, tokens) {
    const Format& format = call.table.format;
    const Row scratch(x.columns);
    for (int token = 0; token < tokens; ++token) {
      x.round(token, call.x.data + i64{4} * token * format.width, scratch);
      for (int tier = 0; tier < kTiers; ++tier) {
        if (format.adaptive ? tier == 0 || format.tier_rows[tier] == 0 : tier > 0) continue;
        RowProduct& product = of[token][tier];
        product.table = &call.table, product.tier = tier, product.group_sums = x.group_sums(token);
        product.step = x.step(token), product.shift = x.shift(token);
        prepare_product(product, format.layouts[tier], x, token);
      }
    }
  }

  const Activations x;
  RowProduct of[kFewTokens][kTiers];
};

// Rows for one task: enough that the start of a stream and of a thread do not show.
INLINE i64 rows_per_task(const LinearCall& call) {
  const i64 rows = grain_for(call.table.rows, call.threads, 65536 / call.table.format.width, 1 << 14);
  return round_up(rows, kRowsAtOnce * kLanes);
}

bool linear_packed_rows(const LinearCall& call, int tokens) {
  const RowProducts products(call, tokens);
  return parallel(call.table.rows, rows_per_task(call), call.threads, [&](i64 begin, i64 end) {
    float results[kChunkRows];
    for (i64 first = begin; first < end; first += kChunkRows)
      for (int token = 0; token < tokens; ++token) {
        const RowProduct& product = products.of[token][0];
        const i64 count = min<i64>(kChunkRows, end - first);
        multiply_rows(product, first, first + count, results);
        for (int at = 0; at < count; at += kLanes)
          write_results(call, token, first + at, load<Floats>(results + at), count - at);
      }
    return true;
  });
}

// Multiplies tier after tier, as they lie in memory, and then puts the results in the rows' order.
bool linear_adaptive_rows(const LinearCall& call, int tokens) {
  const Table& table = call.table;
  const i64* const tier_rows = table.format.tier_rows;
  i64 tier_at[kTiers + 1] = {};
  for (int tier = 0; tier < kTiers; ++tier)
    tier_at[tier + 1] = tier_at[tier] + round_up(tier_rows[tier], kLanes);
  const i64 slots = tier_at[kTiers];
  const Buffer memory(4 * tokens * slots, Buffer::uninitialized);
  float* const by_slot = memory.as<float>();
  const RowProducts products(call, tokens);

  parallel(slots, rows_per_task(call), call.threads, [&](i64 begin, i64 end) {
    for (int tier = 0; tier < kTiers; ++tier) {
      const i64 last = min(end - tier_at[tier], tier_rows[tier]);
      for (i64 first = max<i64>(begin - tier_at[tier], 0); first < last; first += kChunkRows)
        for (int token = 0; token < tokens; ++token) {
          const RowProduct& product = products.of[token][tier];
          const i64 stop = min(first + kChunkRows, last);
          float* const out = by_slot + token * slots + tier_at[tier] + first;
          if (tier)
            multiply_rows(product, first, stop, out);
          else
            std::memset(out, 0, 4 * (stop - first));
        }
    }
    return true;
  });

  return parallel(table.rows, 1 << kPlaceBits, call.threads, [&](i64 begin, i64 end) {
    // Adding an entry to its tier's base gives the slot; the entry's tier bits are taken off here.
    u64 base[kTiers];
    for (int tier = 0; tier < kTiers; ++tier)
      base[tier] = load<u64>(table.starts + 8 * ((begin >> kPlaceBits) * kTiers + tier)) +
                   tier_at[tier] - (tier << kPlaceBits);
    float results[kChunkRows];
    for (int token = 0; token < tokens; ++token)
      for (i64 first = begin; first < end; first += kChunkRows) {
        const i64 count = min<i64>(kChunkRows, end - first);
        for (int at = 0; at < count; ++at) {
          const unsigned entry = load<std::uint16_t>(table.map + 2 * (first + at));
          const u64 slot = base[entry >> kPlaceBits] + entry;
          if (slot >= u64(slots)) return false;
          results[at] = by_slot[token * slots + slot];
        }
        for (int at = 0; at < count; at += kLanes)
          write_results(call, token, first + at, load<Floats>(results + at), count - at);
      }
    return true;
  });
}
