// The fast bag: sums and means of 2, 4 and 8-bit rows, with the sums held in registers.
//
// A unit is kLanes bytes, one to a lane. Each code of a byte has its own sum and is never shifted
// down; the top one needs no mask: its sum is the whole byte's less the other codes' sums.
// Offsets are summed apart, once a group rather than once a value.
#pragma once

// Consecutive bags of one feature. Bag b is located.rows[bounds[b]] to [bounds[b + 1]].
struct Bags {
  const Table& table;
  const Located& located;
  const i64* bounds;
  i64 count;
  Mode mode;
  const u8* weights;  // floats, or null
  bool padded;
  Array out;
  i64 out_at, out_stride;
  int ahead;           // rows, at most kPrefetchRows
  const u8* next_ids;  // those of the next task, prefetched a little at a time
  int id_bytes;

  INLINE float divisor(i64 bag) const {
    i64 members = bounds[bag + 1] - bounds[bag];
    for (i64 at = bounds[bag]; padded && at < bounds[bag + 1]; ++at)
      members -= located.rows[at] == table.padding;
    return max<i64>(members, 1);
  }
};

enum class Scaling { row_f16, row_f32, groups };

template <int Bits, int Units, Scaling Kind>
class Tile {
 public:
  static constexpr int kFields = 8 / Bits, kUnitWidth = kLanes * kFields;

  // Pools Units units of every bag, from `first_unit` on.
  static NOINLINE void pool(const Bags& shared, int first_unit) {
    const Bags bags = shared;
    const Tile tile(bags.table.format.layouts[0], first_unit);
    for (int at = 0; at < bags.ahead; ++at) tile.fetch(bags.located.rows[at]);
    for (i64 bag = 0; bag < bags.count; ++bag) {
      Sums sums = {};
      // Codes are all positive, so the offsets are added in regularly to limit rounding error.
      for (i64 at = bags.bounds[bag], end = bags.bounds[bag + 1]; at < end; at += 64) {
        for (i64 id = at; id < min(end, at + 64); id += 8) prefetch(bags.next_ids, id * bags.id_bytes);
        // The literal null gives unweighted bags a loop of their own, with no test in it.
        if (bags.weights)
          tile.add_rows(bags, bags.weights, at, min(end, at + 64), sums);
        else
          tile.add_rows(bags, nullptr, at, min(end, at + 64), sums);
      }
      const float factor = bags.mode == Mode::mean ? 1 / bags.divisor(bag) : 1;
      tile.finish(sums, factor, bags.mode, bags.out, bags.out_at + bag * bags.out_stride);
    }
  }

 private:
  using Sums = Floats[Units][kFields];
  using Offsets = std::conditional_t<Kind == Scaling::row_f32, float, Floats>;

  // Four 8-bit units share one load, and each masks its byte of every word. That needs no shuffle.
  static constexpr bool kByWords = Bits == 8 && Units % 4 == 0 && Kind != Scaling::groups;
  static constexpr int step_of(int unit, int field) {
    return 1 << (kByWords ? unit % 4 % 3 * 8 : field * Bits);
  }

  INLINE Tile(const Layout& layout, int first_unit)
      : layout_(layout), first_byte_(first_unit * kLanes), first_column_(first_unit * kUnitWidth) {
    first_group_ = first_column_ / layout.group;
    for (int unit = 0; Kind == Scaling::groups && unit < Units; ++unit)
      group_[unit] = Ints{} + ((first_column_ + unit * kUnitWidth) / layout.group - first_group_);
  }

  INLINE void fetch(const u8* row) const {
    UNROLL for (int at = 0; at < Units * kLanes; at += 64) prefetch(row, first_byte_ + at);
    if (Units * kLanes > 32 && Units * kLanes % 64 != 16)
      prefetch(row, first_byte_ + Units * kLanes - 1);
    prefetch(row, layout_.row_bytes - 1);
  }

  static INLINE Ints bytes_of(const u8* from, int unit) {
    if (!kByWords) return widen_bytes(from + unit * kLanes);
    const Words words = load_once(from + unit / 4 * sizeof(Words));
    return (Ints)(unit % 4 == 3 ? words >> 24 : words & 255 * step_of(unit, 0));
  }

  static INLINE Floats field_of(Ints bytes, int field) {
    const int mask = ((1 << Bits) - 1) << field * Bits;
    if (field == kFields - 1) return to_floats(bytes);
    // Where the field lies in the bits that index a vector, one permute masks and converts it.
    if (kLanes > 4 && mask < kLanes) return permute(to_floats(lane_numbers() & mask), bytes);
    return to_floats(bytes & mask);
  }

  INLINE void add_row(const u8* row, const u8* weight, Sums& sums, Offsets& offsets) const {
    Floats scale;
    Offsets offset;
    if constexpr (Kind == Scaling::groups) {
      const GroupTerms terms = load_terms(layout_, row, first_group_);
      scale = terms.scale;
      offset = fma(scale, -terms.zero, terms.offset);
      if (weight) scale *= load<float>(weight), offset *= load<float>(weight);
    } else if constexpr (Kind == Scaling::row_f32) {
      const float factor = weight ? load<float>(weight) : 1;
      scale = splat(load<float>(row + layout_.code_bytes) * factor);
      offset = load<float>(row + offset_at_) * factor;
    } else {
      // The row's scale in even lanes, and what follows it in odd ones.
      const u8* pair = row + layout_.code_bytes;
      using Pairs = unsigned __attribute__((vector_size(2 * kLanes)));
      offset = from_halves((Halves)(Pairs{} + load<unsigned>(pair)));
      if (weight) offset *= load<float>(weight);
      scale = shuffle<even>(offset, offset);
    }
    offsets += offset;
    UNROLL for (int unit = 0; unit < Units; ++unit) {
      const Ints bytes = bytes_of(row + first_byte_, unit);
      const Floats factor = Kind == Scaling::groups ? permute(scale, group_[unit]) : scale;
      UNROLL for (int field = 0; field < kFields; ++field)
        sums[unit][field] = fma(field_of(bytes, field), factor, sums[unit][field]);
    }
  }

  INLINE void add_rows(const Bags& bags, const u8* weights, i64 at, i64 end, Sums& sums) const {
    const u8 *const *rows = bags.located.rows, *const *coming = rows + bags.ahead;
    Offsets offsets{};
    auto add = [&](i64 at, Sums& to) __attribute__((always_inline)) {
      fetch(coming[at]);
      add_row(rows[at], weights ? weights + 4 * at : nullptr, to, offsets);
    };
    // With few accumulators, FMA latency is the limit, so odd rows get their own.
    if constexpr (Units * kFields <= 4) {
      Sums odd = {};
      for (; at + 1 < end; at += 2) add(at, sums), add(at + 1, odd);
      UNROLL for (int i = 0; i < Units * kFields; ++i) sums[i / kFields][i % kFields] += odd[i / kFields][i % kFields];
    }
    for (; at < end; ++at) add(at, sums);
    add_offsets(offsets, sums);
  }

  INLINE void add_offsets(Offsets summed, Sums& sums) const {
    Floats offsets = summed - Floats{};
    if (Kind != Scaling::groups)
      offsets = layout_.grid == Grid::offset ? shuffle<odd>(offsets, offsets)
                                             : shuffle<even>(offsets, offsets) * -layout_.zero;
    UNROLL for (int unit = 0; unit < Units; ++unit) {
      const Floats offset = Kind == Scaling::groups ? permute(offsets, group_[unit]) : offsets;
      UNROLL for (int field = 0; field < kFields; ++field) {
        const int step = kByWords || field < kFields - 1 ? step_of(unit, field) : 255 / ((1 << Bits) - 1);
        sums[unit][field] = fma(offset, splat(step), sums[unit][field]);
      }
    }
  }

  INLINE void finish(Sums& sums, float factor, Mode mode, const Array& out, i64 out_at) const {
    UNROLL for (int unit = 0; unit < Units; ++unit) {
      Floats(&v)[kFields] = sums[unit];
      UNROLL for (int field = 0; field < kFields - 1; ++field) v[kFields - 1] -= v[field];
      UNROLL for (int field = 0; field < kFields; ++field) v[field] *= factor / step_of(unit, field);
      if constexpr (kFields == 4) zip(v[0], v[2]), zip(v[1], v[3]), zip(v[2], v[3]);
      if constexpr (kFields >= 2) zip(v[0], v[1]);
    }
    UNROLL for (int unit = 0; kByWords && unit < Units; unit += 4) {
      Floats &a = *sums[unit], &b = *sums[unit + 1], &c = *sums[unit + 2], &d = *sums[unit + 3];
      zip(a, c), zip(b, d), zip(c, d), zip(a, b);
    }
    const int left = layout_.width - first_column_;
    if (out.type == Type::f32 && left % kLanes == 0) {
      UNROLL for (int i = 0; i < Units * kFields; ++i)
        if (i * kLanes < left) store(out.data + 4 * (out_at + first_column_ + i * kLanes), sums[i / kFields][i % kFields]);
    } else {
      Floats spilled[Units * kFields];
      UNROLL for (int i = 0; i < Units * kFields; ++i) spilled[i] = sums[i / kFields][i % kFields];
      write_all(out, out_at + first_column_, spilled, min(left, Units * kUnitWidth), mode);
    }
  }

  static NOINLINE void write_all(Array out, i64 at, const Floats* v, int count, Mode mode) {
    for (int done = 0; done < count; done += kLanes) write_saturated(out, at + done, *v++, count - done, mode);
  }

  static constexpr int even(int lane) { return lane & ~1; }
  static constexpr int odd(int lane) { return lane | 1; }

  const Layout layout_;
  int first_byte_, first_column_, first_group_;
  int offset_at_ = layout_.grid == Grid::offset ? layout_.offsets_at : layout_.code_bytes;  // or the scale, which implies it
  Ints group_[Units];  // of each unit, among the groups from first_group_ on
};

// Covers a row with the widest tiles that the registers hold, then with ever narrower ones.
template <int Bits, Scaling Kind, int Units = (kLanes == 8 ? 8 : 16) * Bits / 8>
void pool_tiles(const Bags& bags, int unit = 0) {
  const int units = ceil_div(bags.table.format.layouts[0].code_bytes, kLanes);
  // One vector of scales must serve the whole tile.
  if constexpr (Kind != Scaling::groups || Units <= kLanes)
    for (; unit + Units <= units; unit += Units) Tile<Bits, Units, Kind>::pool(bags, unit);
  if constexpr (Units > 1) pool_tiles<Bits, Kind, Units / 2>(bags, unit);
}

template <int Bits>
bool pool_tiles_of(const Bags& bags) {
  const Layout& layout = bags.table.format.layouts[0];
  if (layout.bits != Bits || (layout.groups > 1 && layout.group % (kLanes * 8 / Bits))) return false;
  if (layout.groups > 1 || layout.grid == Grid::zero_point || layout.scale_type == Type::bf16)
    pool_tiles<Bits, Scaling::groups>(bags);
  else if (layout.scale_type == Type::f16)
    pool_tiles<Bits, Scaling::row_f16>(bags);
  else
    pool_tiles<Bits, Scaling::row_f32>(bags);
  return true;
}

// False, having done nothing, if these bags need the general kernel.
bool pool_in_registers(const Bags& bags) {
  return !bags.table.format.adaptive && bags.mode != Mode::max &&
         (pool_tiles_of<4>(bags) || pool_tiles_of<2>(bags) || pool_tiles_of<8>(bags));
}
