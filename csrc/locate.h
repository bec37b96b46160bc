// From ids to the addresses of rows. Every id, row_map entry and map entry is checked here, once,
// so the kernels that follow run without a branch and cannot be misled by a later change to them.
#pragma once

constexpr int kPrefetchRows = 32;

INLINE void prefetch(const u8* base, i64 offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(u64(base) + offset));
}

INLINE void prefetch_row(const u8* row, int bytes) {
  for (int at = 0; at < min(bytes - 1, 1024); at += 64) prefetch(row, at);
  prefetch(row, bytes - 1);
}

// Where row `id` of an adaptive table lies. False if the map points outside the tier.
INLINE bool locate_adaptive(const Table& table, i64 id, const u8*& row, u8& tier) {
  const unsigned entry = load<std::uint16_t>(table.map + 2 * id);
  tier = entry >> kPlaceBits;
  const u64 start = load<u64>(table.starts + 8 * ((id >> kPlaceBits) * kTiers + tier));
  const u64 slot = start + (entry & ((1 << kPlaceBits) - 1));
  if (slot >= u64(table.format.tier_rows[tier])) return false;
  row = tier ? table.row(tier, slot) : table.zeros;
  return true;
}

class Located {
 public:
  // The rows of ids[begin, end). Pruned rows are table.zeros, and padding is table.padding.
  Located(const Table& table, Array ids, i64 begin, i64 end, Array row_map = {}, i64 padding = -1)
      : memory_(9 * (end - begin + kPrefetchRows), Buffer::uninitialized) {
    const i64 count = end - begin;
    rows = memory_.as<const u8*>();
    tiers = reinterpret_cast<u8*>(rows + count + kPrefetchRows);
    std::memset(tiers, 0, count + kPrefetchRows);
    for (int spare = 0; spare < kPrefetchRows; ++spare) rows[count + spare] = table.zeros;
    if (table.format.adaptive || row_map || padding >= 0)
      valid = locate_any(table, ids, begin, count, row_map, padding);
    else if (ids.type == Type::i64)
      valid = locate_plain<i64>(table, ids.data + 8 * begin, count);
    else
      valid = locate_plain<std::int32_t>(table, ids.data + 4 * begin, count);
  }

  const u8** rows;  // followed by kPrefetchRows spare entries
  u8* tiers;
  bool valid;

 private:
  template <class Id>
  bool locate_plain(const Table& table, const u8* ids, i64 count) {
    const u64 limit = table.rows, row_bytes = table.format.layouts[0].row_bytes;
    const u64 base = u64(table.tiers[0]), tail_from = u64(table.tail_from);
    const u64 to_tail = u64(table.tail) - tail_from;
    const u8** const out = rows;
    const u64 in_place = min(limit, tail_from > base ? u64(ceil_div(tail_from - base, row_bytes)) : 0);  // the rest is in the tail
    _Pragma("GCC unroll 4") for (i64 at = 0; at < count; ++at) {
      const u64 id = load<Id>(ids + at * sizeof(Id));
      store(out + at, base + id * row_bytes);
      if (__builtin_expect(id < in_place, 1)) continue;
      if (id >= limit) return false;
      store(out + at, base + id * row_bytes + to_tail);
    }
    return true;
  }

  bool locate_any(const Table& table, Array ids, i64 begin, i64 count, Array row_map, i64 padding) {
    const u64 limit = row_map ? row_map.size : table.rows;
    for (i64 at = 0; at < count; ++at) {
      const i64 id = ids.index(begin + at);
      if (u64(id) >= limit) return false;
      const i64 row = row_map ? row_map.index(id) : id;
      if (row < -1 || row >= table.rows) return false;
      if (id == padding)
        rows[at] = table.padding;
      else if (row == -1)
        rows[at] = table.zeros;
      else if (!table.format.adaptive)
        rows[at] = table.row(0, row);
      else if (!locate_adaptive(table, row, rows[at], tiers[at]))
        return false;
    }
    return true;
  }

  Buffer memory_;
};
