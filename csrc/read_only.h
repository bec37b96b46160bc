// The benchmark's limit: reads what a kernel reads, and does nothing with it.
#pragma once

INLINE void keep(Ints value) {
  volatile int sink = reduce((Floats)value, greater)[0] != 0;
  (void)sink;
}

bool read_only(const Table& table, Array bytes, Array ids, int threads) {
  constexpr int kBytes = sizeof(Ints);
  if (!ids) {
    const i64 lines = bytes.size / 64;
    return parallel(lines, grain_for(lines, threads, 1024, 1 << 16), threads, [&](i64 begin, i64 end) {
      Ints seen{};
      for (const u8* line = bytes.data + 64 * begin; line < bytes.data + 64 * end; line += 64) {
        prefetch(line, kPrefetchBytes);
        UNROLL for (int at = 0; at < 64; at += kBytes) seen ^= load<Ints>(line + at);
      }
      keep(seen);
      return true;
    });
  }
  return parallel(ids.size, grain_for(ids.size, threads, 256, 2048), threads, [&](i64 begin, i64 end) {
    const Located located(table, ids, begin, end);
    if (!located.valid) return false;
    const auto size = [&](i64 at) { return table.format.layouts[located.tiers[at]].row_bytes; };
    int seen = 0;
    for (i64 at = 0; at < end - begin; ++at) {
      prefetch_row(located.rows[at + kPrefetchRows], size(at + kPrefetchRows));
      // One byte of each cache line brings in all of it.
      for (int byte = 0; byte < size(at); byte += 64) seen ^= located.rows[at][byte];
      seen ^= located.rows[at][size(at) - 1];
    }
    keep(Ints{} + seen);
    return true;
  });
}
