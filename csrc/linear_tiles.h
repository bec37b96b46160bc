// Linear for many tokens on Intel's matrix unit, AMX, which multiplies tiles of bfloat16.
//
// Integer tiles would have to be stored and scaled after each group. So rows are decoded instead,
// a panel at a time. A narrow value is one bfloat16. A wide one is two: its rounding and the residual.
#pragma once

constexpr int kTileColumns = 2 * kLanes, kBlock = 2 * kLanes;  // a block is two tiles of rows or tokens
constexpr int kLeastTileTokens = 64;                           // for each part; fewer do not repay the decoding
constexpr i64 kLeastStreamed = 1 << 23;                        // results, from which stores are non-temporal

// Configures AMX's eight tile registers, of kLanes vectors each, for this object's lifetime.
struct TileRegisters {
  TileRegisters() {
    alignas(64) u8 shapes[64] = {1};
    for (int tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = sizeof(Floats), shapes[48 + tile] = kLanes;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }

  template <int Tile>
  static INLINE void load(const Floats* from) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(sizeof(Floats)), "i"(Tile) : "memory");
  }
  // Rows are read once, with a streaming hint that leaves L1 to the tokens.
  template <int Tile>
  static INLINE void load_passing(const Floats* from) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(sizeof(Floats)), "i"(Tile) : "memory");
  }
  template <int Tile>
  static INLINE void store_and_clear(Floats* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1); tilezero %%tmm%c2" ::"r"(to), "r"(sizeof(Floats)), "i"(Tile) : "memory");
  }
  template <int Sums, int Rows, int Tokens>
  static INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Tokens));
  }
};

// Rows or tokens as bfloat16: [block][kTileColumns columns][part][row or token].
template <int Parts>
struct Tiles {
  Tiles(i64 count, int width)
      : steps(ceil_div(width, kTileColumns)), memory(round_up(count, kBlock) * steps * Parts * sizeof(Floats)) {}

  INLINE Floats* block(i64 first) const { return memory.as<Floats>() + first * steps * Parts; }

  // `values` are padded with zeros. A lane pairs two columns that are kLanes apart.
  INLINE void put(i64 index, const float* values) const {
    Floats* to = block(index / kBlock * kBlock) + index % kBlock;
    for (int step = 0, count = steps; step < count; ++step, values += kTileColumns) {
      Floats a = load<Floats>(values), b = load<Floats>(values + kLanes);
      UNROLL for (int part = 0; part < Parts; ++part, to += kBlock) {
        const Words first = ((Words)a + 0x8000) & 0xffff0000, second = ((Words)b + 0x8000) & 0xffff0000;
        *to = (Floats)(first >> 16 | second);
        a -= (Floats)first, b -= (Floats)second;
      }
    }
  }

  const int steps;
  const Buffer memory;
};

// Gives a block of rows times a block of tokens as four tiles, in which each vector is a row.
template <int Parts>
INLINE void multiply_blocks(const Floats* rows, const Floats* tokens, int steps, Floats (&sums)[4][kLanes]) {
  using T = TileRegisters;
  const auto pass = [](const Floats* rows, const Floats* tokens) __attribute__((always_inline)) {
    if (rows) T::load_passing<4>(rows);
    if (tokens) T::load<6>(tokens);
    T::add_product<0, 4, 6>();
    if (rows) T::load_passing<5>(rows + kLanes);
    T::add_product<1, 5, 6>();
    if (tokens) T::load<7>(tokens + kLanes);
    T::add_product<2, 4, 7>();
    T::add_product<3, 5, 7>();
  };
  for (int step = 0; step < steps; ++step, rows += Parts * kBlock, tokens += Parts * kBlock) {
    pass(rows + (Parts - 1) * kBlock, tokens);
    if (Parts == 2) pass(rows, nullptr), pass(nullptr, tokens + kBlock);
  }
  T::store_and_clear<0>(sums[0]), T::store_and_clear<1>(sums[1]);
  T::store_and_clear<2>(sums[2]), T::store_and_clear<3>(sums[3]);
}

// Writes at most kLanes of `rows` rows from `row` on, and the same of the tokens.
NOINLINE void write_tile(const LinearCall& call, const Floats* sums, i64 row, i64 rows, const u8* tiers, i64 token,
                         i64 tokens, const float* shifts) {
  const Array out = call.out;
  const i64 stride = call.table.rows, at = token * stride + row;
  const Floats bias = call.bias ? load_floats(call.bias.data + 4 * row, rows) : Floats{};
  const Ints stored = widen_bytes(tiers) >= int(call.table.format.adaptive);  // a row of zeros lacks the mean
  Floats results[kLanes];
  UNROLL for (int r = 0; r < kLanes; ++r) results[r] = sums[r] + load<Floats>(shifts);
  transpose(results);
  UNROLL for (Floats& v : results) v = stored ? v + bias : bias;
  const bool whole = out.type == Type::f32 && min(rows, tokens) >= kLanes;
  if (whole && out.size >= kLeastStreamed && (u64(out.data) | 4 * stride) % sizeof(Floats) == 0) {
    UNROLL for (int t = 0; t < kLanes; ++t) _mm512_stream_ps((float*)out.data + at + t * stride, results[t]);
  } else if (whole) {
    UNROLL for (int t = 0; t < kLanes; ++t) store(out.data + 4 * (at + t * stride), results[t]);
  } else {
    Floats spilled[kLanes];
    UNROLL for (int t = 0; t < kLanes; ++t) spilled[t] = results[t];
    ROLLED for (int t = 0; t < min<i64>(kLanes, tokens); ++t) write(out, at + t * stride, spilled[t], rows);
  }
}

template <int Parts>
bool linear_tiles(const LinearCall& call, i64 tokens) {
  const Table& table = call.table;
  const int width = table.format.width;
  const Tiles<Parts> x(tokens, width);
  const Row shifts(tokens);
  parallel(tokens, kBlock, call.threads, [&](i64 begin, i64 end) {
    Token input(call);
    for (i64 token = begin; token < end; ++token) {
      input.take(token);
      x.put(token, input.values);
      Floats zeros{};  // or NaN, which NaN or infinity in a token makes of all its results
      for (int at = 0; at < width; at += kLanes) zeros = fma(load<Floats>(input.values + at), Floats{}, zeros);
      shifts[token] = input.shift + reduce(zeros, add)[0];
    }
    for (Floats* tile = x.block(begin); tile < x.block(begin + kBlock); tile += kLanes) transpose(tile);
    return true;
  });

  const i64 panel_rows = round_up(min(256, 1 + (1 << 18) / (Parts * width)), kBlock);  // it stays in cache
  const i64 grain = round_up(grain_for(table.rows, call.threads, 1, 8 * panel_rows), kBlock);
  return parallel(table.rows, grain, call.threads, [&](i64 begin, i64 end) {
    const Buffer numbers(8 * (end - begin), Buffer::uninitialized);
    for (i64 row = begin; row < end; ++row) numbers.as<i64>()[row - begin] = row;
    const Located located(table, {numbers.as<u8>(), end - begin, Type::i64}, 0, end - begin);
    if (!located.valid) return false;
    const RowReader reader(table, located);
    const Tiles<Parts> panel(min(panel_rows, end - begin), width);
    const Row decoded(width + kLanes);
    float* const values = decoded;
    const TileRegisters registers;
    for (i64 first = begin; first < end; first += panel_rows) {
      const i64 last = min(end, first + panel_rows);
      for (i64 row = first; row < last; ++row) {
        reader.coded(row - begin, [values](int column, Floats v) { store(values + column, v); });
        store(values + width, Floats{});
        panel.put(row - first, values);
      }
      for (i64 token = 0; token < tokens; token += kBlock)
        for (i64 row = first; row < last; row += kBlock) {
          Floats sums[4][kLanes];
          multiply_blocks<Parts>(panel.block(row - first), x.block(token), x.steps, sums);
          for (int tile = 0; tile < 4; ++tile) {
            const i64 at = row + tile % 2 * kLanes, from = token + tile / 2 * kLanes;
            if (at < last && from < tokens)
              write_tile(call, sums[tile], at, last - at, located.tiers + (at - begin), from, tokens - from, shifts + from);
          }
        }
    }
    _mm_sfence();
    return true;
  });
}

// bfloat16 has under a third of the error of a row's 8-bit integers, so no row is scored again.
bool linear_with_tiles(const LinearCall* calls, int count) {
  const i64 tokens = calls->x.size / calls->table.format.width;
  if (tokens < kLeastTileTokens || !may_use_tiles()) return linear(calls, count);
  return std::all_of(calls, calls + count, [=](const LinearCall& call) {
    if (call.narrow) return linear_tiles<1>(call, tokens);
    return tokens < 2 * kLeastTileTokens ? linear(&call, 1) : linear_tiles<2>(call, tokens);
  });
}
