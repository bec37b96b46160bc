// Linear: chooses a kernel, and recomputes a head's top logits in float32.
#pragma once

// A panel mixes the tiers, so one precision must serve them all.
bool suits_narrow_panels(const Format& format) {
#if defined(EMBPACK_DOT_BYTES)
  if (format.adaptive) return true;
#endif
  for (int tier = 0; tier < kTiers; ++tier)
    if (format.stores(tier) && !suits_narrow(format.layouts[tier])) return false;
  return true;
}

struct Scored {
  float score;
  i64 index;
};

// Moves the best to the front, the least of them last, and says how many they are.
i64 keep_best(Scored* items, i64 count, i64 most) {
  const i64 kept = min(count, most);
  if (kept) std::nth_element(items, items + kept - 1, items + count, [](Scored a, Scored b) { return a.score > b.score; });
  return kept;
}

// Top-k of a token's results. Only the k blocks with the largest maxima can hold them.
class BestRows {
 public:
  explicit BestRows(const LinearCall& call)
      : call_(call), rows_(call.table.rows), blocks_(ceil_div(rows_, kBlockRows)),
        memory_(sizeof(Scored) * (blocks_ + kBlockRows * call.rescored) + 8 * call.rescored, Buffer::uninitialized) {}

  Array of(i64 token) const {
    const Array out = call_.out;
    Scored *const blocks = memory_.as<Scored>(), *const rows = blocks + blocks_;
    for (i64 block = 0; block < blocks_; ++block) {
      Floats highest = splat(-__builtin_inff());  // `max` keeps this, and not a NaN
      each_vector(out, token, block, [&](i64, Floats v) { highest = max(v, highest); });
      blocks[block] = {reduce(highest, [](Floats a, Floats b) { return max(a, b); })[0], block};
    }
    const i64 kept = keep_best(blocks, blocks_, call_.rescored);
    const float least = blocks[kept - 1].score;
    i64 found = 0;
    for (i64 at = 0; at < kept; ++at)
      each_vector(out, token, blocks[at].index, [&](i64 row, Floats v) {
        for (int lane = 0; lane < min<i64>(kLanes, rows_ - row); ++lane) {
          rows[found] = {v[lane], row + lane};
          found += v[lane] >= least || (kept < call_.rescored && v[lane] == v[lane]);
        }
      });
    found = keep_best(rows, found, call_.rescored);
    i64* const ids = reinterpret_cast<i64*>(rows + kBlockRows * call_.rescored);
    for (i64 at = 0; at < found; ++at) ids[at] = rows[at].index;
    return {reinterpret_cast<u8*>(ids), found, Type::i64};
  }

 private:
  static constexpr i64 kBlockRows = 64;

  // Lanes past the last row are NaN.
  template <class Visit>
  INLINE void each_vector(const Array& out, i64 token, i64 block, Visit visit) const {
    for (i64 row = block * kBlockRows, end = min(rows_, row + kBlockRows); row < end; row += kLanes) {
      const Floats v = read(out, token * rows_ + row, end - row);
      visit(row, end - row >= kLanes ? v : lane_numbers() < int(end - row) ? v : splat(__builtin_nanf("")));
    }
  }

  const LinearCall& call_;
  const i64 rows_, blocks_;
  const Buffer memory_;
};

// Multiplies each token's best rows again, in float32.
bool rescore(const LinearCall& call, i64 tokens) {
  const Table& table = call.table;
  const int width = table.format.width;
  return parallel(tokens, grain_for(tokens, call.threads, 1, 64), call.threads, [&](i64 begin, i64 end) {
    const BestRows best(call);
    Token input(call);
    for (i64 token = begin; token < end; ++token) {
      const Array ids = best.of(token);
      const Located located(table, ids, 0, ids.size);
      if (!located.valid) return false;
      const RowReader reader(table, located);
      input.take(token);
      for (i64 at = 0; at < ids.size; ++at) {
        if (table.format.adaptive && located.tiers[at] == 0) continue;
        Floats sum{};
        reader.coded(at, [&](int column, Floats v) {
          sum = fma(lane_numbers() < width - column ? v : Floats{}, load<Floats>(input.values + column), sum);
        });
        write_results(call, token, ids.index(at), reduce(sum, add) + input.shift, 1);
      }
    }
    return true;
  });
}

bool linear(const LinearCall* calls, int count) {
  const i64 tokens = calls->x.size / calls->table.format.width;
  if (tokens <= kFewTokens && !linear_rows(calls, count, tokens)) return false;
  for (const LinearCall* call = calls; call < calls + count; ++call) {
    const bool is_few = tokens <= kFewTokens;
    const bool narrow = call->narrow && Narrow::kWords == 1 && (is_few || suits_narrow_panels(call->table.format));
    if (!is_few && !(narrow ? linear_panels<Narrow> : linear_panels<Wide>)(*call, tokens)) return false;
    if (narrow && call->rescored && call->out.size && !rescore(*call, tokens)) return false;
  }
  return true;
}
