// Lookup, and the row reader that it shares with the general bag.
#pragma once

class RowReader {
 public:
  RowReader(const Table& table, const Located& located)
      : table_(table), located_(located), transform_(table),
        coded_(table.format.adaptive ? table.format.width : 0) {
    for (int tier = 0; tier < (table.format.adaptive ? kTiers : 1); ++tier)
      decoders_[tier] = Decoder(table.format.layouts[tier]);
    for (int at = 0; at < kAhead; ++at) fetch(at);
  }

  // Emits the row's stored values: for an adaptive table, before the transform.
  template <class Emit>
  INLINE void coded(i64 at, Emit emit) const {
    fetch(at + kAhead);
    decoders_[located_.tiers[at]](located_.rows[at], emit);
  }

  template <class Emit>
  INLINE void restored(i64 at, Emit emit) const {
    if (located_.tiers[at] == 0) return coded(at, emit);  // packed, or all zeros
    float* const row = coded_;
    coded(at, [row](int column, Floats v) { store(row + column, v); });
    transform_.restore(row, 1, emit);
  }

 private:
  static constexpr int kAhead = 8;

  INLINE void fetch(i64 at) const {
    prefetch_row(located_.rows[at], table_.format.layouts[located_.tiers[at]].row_bytes);
  }

  const Table& table_;
  const Located& located_;
  Transform transform_;
  Row coded_;
  Decoder decoders_[kTiers];
};

// As `write`, for decoded values or their sums. kernels/reference.py's `saturated` says why.
INLINE void write_saturated(const Array& out, i64 at, Floats v, i64 count, Mode mode = Mode::max) {
  const Floats most = splat(65504), reach = most * (mode == Mode::sum ? 1.5f : 4.0f);
  if (out.type == Type::f16) v = abs(v) < reach ? max(min(v, most), -most) : v;
  write(out, at, v, count);
}

bool lookup(const LookupCall& call) {
  const int width = call.table.format.width;
  const i64 grain = grain_for(call.ids.size, call.threads, 16384 / width, 2048);
  return parallel(call.ids.size, grain, call.threads, [&](i64 begin, i64 end) {
    const Located located(call.table, call.ids, begin, end, call.row_map);
    if (!located.valid) return false;
    const RowReader reader(call.table, located);
    const Array out = call.out;
    for (i64 at = begin; at < end; ++at) {
      if (out.type == Type::f32 && width % kLanes == 0) {
        u8* const row = out.data + 4 * at * width;
        reader.restored(at - begin, [row](int column, Floats v) { store(row + 4 * column, v); });
      } else {
        reader.restored(at - begin, [=](int column, Floats v) {
          write_saturated(out, at * width + column, v, width - column);
        });
      }
    }
    return true;
  });
}
