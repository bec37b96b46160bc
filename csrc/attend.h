// One token's attention over a cache, for which torch's operators take longer to call than to run.
#pragma once

// One query head. Places are taken kLanes at a time; those past the last repeat it, with no weight.
template <Type Kind>
NOINLINE void attend_head(const AttendCall& call, i64 head, const u8* mask, i64 filled) {
  const i64 size = size_of(Kind), width = call.width, first = head / call.group * call.places;
  const auto each_block = [&](const Array& cache, auto visit) __attribute__((always_inline)) {
    for (i64 start = 0; start < filled; start += kLanes) {
      const u8* rows[kLanes];
      UNROLL for (int r = 0; r < kLanes; ++r) rows[r] = cache.data + (first + min(start + r, filled - 1)) * width * size;
      visit(start, rows);
    }
  };
  const Row weights(filled), mixed(width);
  each_block(call.keys, [&](i64 start, const u8* const* rows) {
    Floats sums[kLanes] = {};
    for (i64 at = 0; at < width; at += kLanes) {
      const Floats query = load_as_floats(call.queries.data + (head * width + at) * size, Kind);
      UNROLL for (int r = 0; r < kLanes; ++r) sums[r] = fma(query, load_as_floats(rows[r] + at * size, Kind), sums[r]);
    }
    store(weights + start, reduce_rows(sums, add) * call.scale);
  });
  float most = -__builtin_inff(), total = 0;
  for (i64 place = 0; place < filled; ++place) most = mask[place] ? max(most, weights[place]) : most;
  for (i64 place = 0; place < round_up(filled, kLanes); ++place)
    total += weights[place] = place < filled && mask[place] ? __builtin_expf(weights[place] - most) : 0;
  each_block(call.values, [&](i64 start, const u8* const* rows) {
    for (i64 at = 0; at < width; at += kLanes) {
      Floats sum{};
      UNROLL for (int r = 0; r < kLanes; ++r) sum = fma(splat(weights[start + r]), load_as_floats(rows[r] + at * size, Kind), sum);
      store(mixed + at, load<Floats>(mixed + at) + sum);
    }
  });
  for (i64 at = 0; at < width; at += kLanes)
    write(call.out, head * width + at, load<Floats>(mixed + at) / (filled ? total : 1), kLanes);
}

void attend(const AttendCall& call) {
  const i64 heads = call.queries.size / call.width, heads_each = heads / (call.mask.size / call.places);
  const Type type = call.keys.type;
  const auto run = type == Type::f32 ? attend_head<Type::f32> : type == Type::f16 ? attend_head<Type::f16> : attend_head<Type::bf16>;
  for (i64 first = 0; first < heads; first += heads_each) {
    const u8* const mask = call.mask.data + first / heads_each * call.places;
    i64 filled = call.places;
    while (filled && !mask[filled - 1]) --filled;
    parallel(heads_each, 1 + (1 << 14) / (1 + filled * call.width), call.threads, [&](i64 begin, i64 end) {
      for (i64 head = begin; head < end; ++head) run(call, first + head, mask, filled);
      return true;
    });
  }
}
