// Linear for a few tokens (GEMV): each row is multiplied as it lies in memory, and read once.
#pragma once

// The cheapest way to get a vector or two of codes from a row. It may reorder them; the
// activations are put in the same order.
template <int Bits, bool Grouped, bool Trellis>
struct Step {
  // Two or four codes in each byte of a full vector, which share a load, a conversion and a scaling.
  // Where vectors are widest, so long a step would waste too much at a row's end.
  static constexpr bool kShortSteps = !Grouped && !Trellis && kLanes == 16;
  static constexpr bool kPaired = Bits == 4 ? !kShortSteps : !Trellis && (Bits == 3 || (Bits == 2 && !Grouped && !kShortSteps));
  static constexpr int kVectors = kPaired ? 8 / Bits : 1;
  static constexpr int kCodes = kVectors * kStepCodes, kBytes = kCodes * Bits / 8;
  // The bytes repeated across the vector, each copy shifted to another of their codes.
  static constexpr bool kRepeated = !kPaired && !Grouped && !Trellis && Bits < 8 && 8 % Bits == 0 && kBytes >= 4;

  // With AVX2, trellis codes take a quarter fewer instructions if a run of them is first put in bytes.
  static constexpr bool kStaged = Trellis && !kPaired && kLanes == 8;

  static constexpr int kApart = kPaired || kRepeated ? 8 / Bits : 1;  // the columns of adjacent codes

  template <class Codes>
  INLINE void unpack(const u8* from, bool starts_row, Codes (&codes)[kVectors]) const {
    constexpr unsigned mask = ((1 << Bits) - 1) * 0x01010101u;
    if constexpr (kPaired && Trellis) {
      Ints levels[2];
      nibble_levels(from, starts_row, levels);
      UNROLL for (int v = 0; v < 2; ++v) codes[v] = Codes::of_bytes(unbiased(levels[v]));
    } else if constexpr (kPaired) {
      const Words bytes = Bits == 3 ? (Words)in_order.unpack<ByteCodes>(from, false).part[0] : load_once(from);
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = Codes::of_bytes((Ints)(bytes >> v * Bits & mask));
    } else if constexpr (kRepeated) {
      const Words shifts = (Words)(lane_numbers() / (kBytes / 4) * Bits);
      codes[0] = Codes::of_bytes((Ints)((Words)repeat<kBytes>(from) >> shifts & mask));
    } else {
      codes[0] = in_order.unpack<Codes>(from, starts_row);
    }
  }

  Unpacker in_order{Bits * kVectors, Trellis && !kPaired && !kStaged};
};

constexpr int kRowsAtOnce = 4;  // they share the loads of the activations
constexpr int kPrefetchBytes = 2048;

// Prefetch into L2, which is 15% faster from memory than into L1.
INLINE void prefetch_stream(const u8* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(u64(at) + kPrefetchBytes), 0, 2);
}

// Partial results of kLanes rows, before the horizontal sums.
struct RowSums {
  Floats totals[kLanes];
  unsigned scales[kLanes], offsets[kLanes];  // of rows that are one group: as stored, in the low bits
};

// One token, made ready for the rows of one tier.
struct RowProduct {
  // Multiplies `count` consecutive rows from each starts[r], into sums[r] from place `first` on.
  void (*dot)(const RowProduct&, const u8* const* starts, int first, int count, RowSums* sums) = nullptr;
  const Layout* layout;
  const float *group_sums, *shares;
  float step, shift;
  Ints* words;        // the activations: the words of each vector of codes, in turn
  Ints* lane_groups;  // for each step of a block of kLanes groups, each lane's group
  Buffer memory;
};

// `Usual` means that is_usual(layout) holds, which saves the branches on the scale type and the grid.
template <class Sum, int Bits, bool Usual>
NOINLINE void dot_groups(const RowProduct& product, const u8* const* starts, int first, int count, RowSums* sums) {
  using S = Step<Bits, true, false>;
  const S reader;
  Layout layout = *product.layout;
  if (Usual) layout.scale_type = Type::f16, layout.grid = Grid::centered;
  const i64 bytes = round_up(layout.code_bytes, S::kBytes);
  const i64 block_bytes = kLanes * layout.group / S::kCodes * S::kBytes;
  const u8* rows[kRowsAtOnce];
  UNROLL for (int r = 0; r < kRowsAtOnce; ++r) rows[r] = starts[r];
  for (int place = first; place < first + count; ++place) {
    Floats results[kRowsAtOnce] = {};
    const Ints* words = product.words;
    int group = 0;
    i64 at = 0;
    do {
      Floats scales[kRowsAtOnce];
      UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
        const Affine affine = load_affine(layout, rows[r], group);
        results[r] = fma(affine.offset, load<Floats>(product.group_sums + group), results[r]);
        scales[r] = Sum::kWords == 1 ? affine.scale * load<Floats>(product.shares + group) : affine.scale;
      }
      const Ints* lane_groups = product.lane_groups;
      const i64 block_end = min(bytes, at + block_bytes);
      do {
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
          prefetch_stream(rows[r] + at);
          typename Sum::Codes codes[S::kVectors];
          reader.unpack(rows[r] + at, at == 0, codes);
          results[r] = fma(total_of<Sum>(codes, words), permute(scales[r], *lane_groups), results[r]);
        }
        words += Sum::kWords * S::kVectors, ++lane_groups;
      } while ((at += S::kBytes) < block_end);
      group += kLanes;
    } while (at < bytes);
    UNROLL for (int r = 0; r < kRowsAtOnce; ++r) sums[r].totals[place] = results[r], rows[r] += layout.row_bytes;
  }
}

// Rows that are one group. Their scales are applied later, to kLanes rows at once.
template <class Sum, int Bits, bool Trellis>
NOINLINE void dot_whole(const RowProduct& product, const u8* const* starts, int first, int count, RowSums* sums) {
  using S = Step<Bits, false, Trellis>;
  const S reader;
  const Layout layout = *product.layout;
  const i64 bytes = round_up(layout.code_bytes, S::kBytes);
  const u8* rows[kRowsAtOnce];
  UNROLL for (int r = 0; r < kRowsAtOnce; ++r) rows[r] = starts[r];
  Ints staged[kRowsAtOnce][S::kStaged ? 1 + Sum::most_steps(Bits) : 1];  // the first is the step before
  for (int place = first; place < first + count; ++place) {
    const Ints* words = product.words;
    i64 at = 0;
    do {
      const bool is_first = at == 0;
      const i64 block_end = min(bytes, at + Sum::most_steps(Bits) / S::kVectors * S::kBytes);
      if constexpr (S::kStaged) {
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r) staged[r][0] = is_first ? Ints{} : staged[r][Sum::most_steps(Bits)];
        for (i64 from = at, step = 1; from < block_end; from += S::kBytes, ++step)
          UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
            staged[r][step] = reader.in_order.template unpack<ByteCodes>(rows[r] + from, false).part[0];
      }
      Sum running[kRowsAtOnce];
      int step = 1;
      do {
        UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
          prefetch_stream(rows[r] + at);
          typename Sum::Codes codes[S::kVectors];
          if constexpr (S::kStaged)
            codes[0] = Sum::Codes::of_bytes(byte_levels<Bits>(reinterpret_cast<const u8*>(staged[r] + step)));
          else
            reader.unpack(rows[r] + at, at == 0, codes);
          UNROLL for (int v = 0; v < S::kVectors; ++v) running[r].add(codes[v], words + v * Sum::kWords);
        }
        words += Sum::kWords * S::kVectors, ++step;
      } while ((at += S::kBytes) < block_end);
      UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
        sums[r].totals[place] = is_first ? running[r].total() : sums[r].totals[place] + running[r].total();
    } while (at < bytes);
    UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
      sums[r].scales[place] = load<unsigned>(rows[r] + layout.code_bytes);
      sums[r].offsets[place] = load<unsigned>(rows[r] + layout.offsets_at);
      rows[r] += layout.row_bytes;
    }
  }
}

// For kLanes rows that are one group, from the four bytes at each one's scale and at its offset.
INLINE Affine affine_of_rows(const Layout& layout, const unsigned* scales, const unsigned* offsets) {
  GroupTerms terms{from_low_bits(load<Words>(scales), layout.scale_type), splat(layout.zero), Floats{}};
  if (layout.grid == Grid::offset) terms.offset = from_low_bits(load<Words>(offsets), layout.scale_type);
  if (layout.grid == Grid::zero_point) terms.zero = to_floats(load<Ints>(offsets) & 255);
  return affine_of(layout, terms);
}

INLINE Floats results_of(const RowProduct& product, const RowSums& sums) {
  Floats totals = reduce_rows(sums.totals, add);
  if (product.layout->groups == 1) {
    const Affine affine = affine_of_rows(*product.layout, sums.scales, sums.offsets);
    totals = fma(totals, affine.scale, affine.offset * product.group_sums[0]);
  }
  return fma(totals, splat(product.step), splat(product.shift));
}

// Writes the results of rows [begin, end) of the tier to `out`.
void multiply_rows(const RowProduct& product, const Table& table, int tier, i64 begin, i64 end, float* out) {
  const i64 in_place = (table.tail_from - table.tiers[tier]) / product.layout->row_bytes;
  // The rows of one pass lie far apart: the memory system serves several streams faster than one.
  const i64 part = ceil_div(end - begin, kRowsAtOnce);
  RowSums sums[kRowsAtOnce] = {};
  for (i64 first = begin; first < begin + part; first += kLanes) {
    const int wanted = min<i64>(kLanes, begin + part - first);
    // Rows that are missing or were copied to the table's tail are found one by one.
    int count = max<i64>(1, min<i64>(wanted, min(end, in_place) - first - (kRowsAtOnce - 1) * part));
    for (int lane = 0; lane < wanted; lane += count, count = 1) {
      const u8* starts[kRowsAtOnce];
      UNROLL for (int r = 0; r < kRowsAtOnce; ++r)
        starts[r] = table.row(tier, min(first + r * part + lane, end - 1));
      product.dot(product, starts, lane, count, sums);
    }
    for (int r = 0; r < kRowsAtOnce && first + r * part < end; ++r) {
      float* const to = out + (first - begin) + r * part;
      const Floats results = results_of(product, sums[r]);
      write({reinterpret_cast<u8*>(to), 0, Type::f32}, 0, results, min<i64>(wanted, end - first - r * part));
    }
  }
}

template <class Sum, int Bits, bool Grouped, bool Trellis>
NOINLINE void prepare_product(RowProduct& product, const Activations& x, i64 token) {
  using S = Step<Bits, Grouped, Trellis>;
  const Layout& layout = *product.layout;
  const i64 columns = x.columns;
  const int block_steps = Grouped ? min<i64>(columns, kLanes * layout.group) / S::kCodes : 0;
  product.group_sums = x.group_sums(token), product.shares = x.shares(token);
  product.step = x.step(token), product.shift = x.shift(token);
  product.memory = Buffer(Sum::kWords * columns + block_steps * sizeof(Ints), Buffer::uninitialized);
  Ints* words = product.words = product.memory.as<Ints>();
  for (i64 start = 0; start < columns; start += S::kCodes) {
    const short* const values = x.values(token) + start;
    short ordered[S::kCodes];
    for (int at = 0; at < S::kCodes / S::kApart; ++at)
      UNROLL for (int k = 0; k < S::kApart; ++k) ordered[k * S::kCodes / S::kApart + at] = values[at * S::kApart + k];
    for (int v = 0; v < S::kVectors; ++v, words += Sum::kWords)
      Sum::split(ordered + v * kStepCodes, kStepCodes, reinterpret_cast<u8*>(words));
  }
  if constexpr (Grouped)
    product.dot = is_usual(layout) ? dot_groups<Sum, Bits, true> : dot_groups<Sum, Bits, false>;
  else
    product.dot = dot_whole<Sum, Bits, Trellis>;
  product.lane_groups = words;
  for (int step = 0; step < block_steps; ++step)
    product.lane_groups[step] = (step * S::kCodes + lane_numbers() * 4 * S::kVectors) / layout.group;
}

template <class Sum, int Tier = 1>
void prepare_product(RowProduct& product, const Layout& layout, const Activations& x, i64 token) {
  constexpr int bits = kTierBits[Tier], most = Sum::kWords == 1 ? kMostNarrowBits : 8;
  if (layout.bits == bits && layout.trellis)
    prepare_product<Wide, bits, false, bits <= kMostTrellisBits>(product, x, token);
  else if (layout.bits == bits && layout.groups > 1)
    prepare_product<Sum, bits, true, false>(product, x, token);
  else if (layout.bits == bits)
    prepare_product<Sum, bits, false, false>(product, x, token);
  else if constexpr (bits < most)
    prepare_product<Sum, Tier + 1>(product, layout, x, token);
}

constexpr int kFewTokens = 4;
constexpr int kChunkRows = 2048;

struct RowProducts {
  RowProducts(const LinearCall& call, int tokens) : wide(call.table, tokens), narrow(call.table, tokens * call.narrow) {
    const Format& format = call.table.format;
    Token input(call);
    for (int token = 0; token < tokens; ++token) {
      input.take(token);
      bool has_wide = false, has_narrow = false;
      for (int tier = 0; tier < kTiers; ++tier) {
        if (!format.stores(tier)) continue;
        RowProduct& product = of[token][tier];
        product.layout = &format.layouts[tier];
        if (call.narrow && suits_narrow(format.layouts[tier])) {
          if (!std::exchange(has_narrow, true)) narrow.round<Narrow>(token, input);
          prepare_product<Narrow>(product, format.layouts[tier], narrow, token);
        } else {
          if (!std::exchange(has_wide, true)) wide.round<Wide>(token, input);
          prepare_product<Wide>(product, format.layouts[tier], wide, token);
        }
      }
    }
  }

  const Activations wide, narrow;
  RowProduct of[kFewTokens][kTiers];
};

// Rows for one task: enough to hide the start-up of a thread and the prefetcher. Packed rows all
// cost the same, so a small table needs only one task a thread.
INLINE i64 rows_per_task(const LinearCall& call) {
  const Table& table = call.table;
  const i64 least = (1 << 16) / table.format.width, small = (1 << 21) / table.format.width;
  const i64 even = table.format.adaptive ? 0 : min(ceil_div(table.rows, max(call.threads, 1)), small);
  return round_up(grain_for(table.rows, call.threads, max<i64>(max(least, even), 1), 1 << 14), kLanes);
}

// Whether the same activations serve both. Each adaptive table has a transform of its own.
INLINE bool takes_input_like(const LinearCall& a, const LinearCall& b) {
  const Layout &x = a.table.format.layouts[0], &y = b.table.format.layouts[0];
  return !a.table.format.adaptive && !b.table.format.adaptive && a.narrow == b.narrow && x.bits == y.bits &&
         x.group == y.group && x.grid == y.grid && x.scale_type == y.scale_type;
}

// One table's part of a call. Its slots are its rows as they lie in memory: tier after tier.
class RowJob {
 public:
  RowJob(const LinearCall& call, int tokens, const RowJob* alike)
      : call_(call), table_(call.table), tokens_(tokens), grain_(rows_per_task(call)),
        products_(alike ? alike->products_ : own_.emplace(call, tokens)) {
    for (int tier = 0; tier < kTiers; ++tier)
      tier_at_[tier + 1] = tier_at_[tier] + round_up(table_.format.tier_rows[tier], kLanes);
    slots_ = table_.format.adaptive ? tier_at_[kTiers] : table_.rows;
    if (table_.format.adaptive) by_slot_ = Buffer(4 * tokens * slots_, Buffer::uninitialized);
  }

  INLINE i64 tasks() const { return ceil_div(slots_, grain_); }

  void multiply(i64 task) const {
    const i64 begin = task * grain_, end = min(slots_, begin + grain_);
    table_.format.adaptive ? multiply_tiers(begin, end) : multiply_packed(begin, end);
  }

  // Puts an adaptive table's results in the rows' order. False if its map is damaged.
  bool finish() const {
    if (!table_.format.adaptive) return true;
    return parallel(table_.rows, 1 << kPlaceBits, call_.threads, [&](i64 begin, i64 end) { return reorder(begin, end); });
  }

 private:
  void multiply_packed(i64 begin, i64 end) const {
    float results[kChunkRows];
    for (i64 first = begin; first < end; first += kChunkRows)
      for (int token = 0; token < tokens_; ++token) {
        const i64 count = min<i64>(kChunkRows, end - first);
        multiply_rows(products_.of[token][0], table_, 0, first, first + count, results);
        for (int at = 0; at < count; at += kLanes)
          write_results(call_, token, first + at, load<Floats>(results + at), count - at);
      }
  }

  void multiply_tiers(i64 begin, i64 end) const {
    for (int tier = 0; tier < kTiers; ++tier) {
      const i64 last = min(end - tier_at_[tier], table_.format.tier_rows[tier]);
      for (i64 first = max<i64>(begin - tier_at_[tier], 0); first < last; first += kChunkRows)
        for (int token = 0; token < tokens_; ++token) {
          const i64 stop = min(first + kChunkRows, last);
          float* const out = by_slot_.as<float>() + token * slots_ + tier_at_[tier] + first;
          if (tier)
            multiply_rows(products_.of[token][tier], table_, tier, first, stop, out);
          else
            std::memset(out, 0, 4 * (stop - first));
        }
    }
  }

  bool reorder(i64 begin, i64 end) const {
    // Adding an entry to its tier's base gives the slot; the entry's tier bits are taken off here.
    u64 base[kTiers];
    for (int tier = 0; tier < kTiers; ++tier)
      base[tier] = load<u64>(table_.starts + 8 * ((begin >> kPlaceBits) * kTiers + tier)) + tier_at_[tier] -
                   (tier << kPlaceBits);
    const u8* const map = table_.map;
    const u64 slots = slots_;
    float results[kChunkRows];
    for (int token = 0; token < tokens_; ++token)
      for (i64 first = begin; first < end; first += kChunkRows) {
        const float* const by_slot = by_slot_.as<float>() + token * slots;
        const i64 count = min<i64>(kChunkRows, end - first);
        for (int at = 0; at < count; ++at) {
          const unsigned entry = load<std::uint16_t>(map + 2 * (first + at));
          const u64 slot = base[entry >> kPlaceBits] + entry;
          if (slot >= slots) return false;
          results[at] = by_slot[slot];
        }
        for (int at = 0; at < count; at += kLanes)
          write_results(call_, token, first + at, load<Floats>(results + at), count - at);
      }
    return true;
  }

  const LinearCall& call_;
  const Table& table_;
  const int tokens_;
  const i64 grain_;
  std::optional<RowProducts> own_;
  const RowProducts& products_;
  i64 tier_at_[kTiers + 1] = {}, slots_;
  Buffer by_slot_;
};

// The threads start once for all the tables.
bool linear_rows(const LinearCall* calls, int count, int tokens) {
  std::optional<RowJob> jobs[kMostProducts];
  i64 tasks = 0;
  for (int at = 0; at < count; ++at) {
    const bool shares = at && takes_input_like(calls[at], calls[at - 1]);
    tasks += jobs[at].emplace(calls[at], tokens, shares ? &*jobs[at - 1] : nullptr).tasks();
  }
  parallel(tasks, 1, calls->threads, [&](i64 task, i64) {
    const std::optional<RowJob>* job = jobs;
    for (; task >= (*job)->tasks(); ++job) task -= (*job)->tasks();
    (*job)->multiply(task);
    return true;
  });
  return std::all_of(jobs, jobs + count, [](const std::optional<RowJob>& job) { return job->finish(); });
}
