// Top-k search: rows are multiplied a run at a time, and ranked while their scores are in cache.
#pragma once

// The best `count` of the rows that it is offered.
class Ranking {
 public:
  // The places have room for twice that. When they are full, the worse half goes.
  Ranking(Scored* places, i64 count) : places_(places), count_(count) {}

  INLINE void offer(float score, i64 row) {
    places_[taken_++] = {score, row};
    if (taken_ == 2 * count_) bar = places_[kept() - 1].score;
  }

  // Moves the best to the front, the least of them last, and says how many they are.
  i64 kept() {
    taken_ = keep_best(places_, taken_, count_);
    return taken_;
  }

  float bar = -__builtin_inff();  // a row that scores no more cannot be among the best

 private:
  Scored* places_;
  i64 count_, taken_ = 0;
};

// Offers one query's products with a run of rows, which begins at row `first` of the table.
template <Metric Kind>
NOINLINE void rank_run(const ScanCall& call, const Table& run, i64 query, const float* products, i64 first,
                       Ranking& ranking) {
  const u8* const lengths = Kind == Metric::dot ? nullptr : call.lengths.data + 4 * first;
  const u8* const allowed = call.mask ? call.mask.data + query * call.rows % call.mask.size + first : nullptr;
  const auto scores_at = [=](i64 at, i64 count) __attribute__((always_inline)) {
    const Floats product = load_floats(products + at, count);
    if (Kind == Metric::dot) return product;
    const Floats length = load_floats(lengths + 4 * at, count);
    return Kind == Metric::cosine ? product / length : fma(length * -0.5f, length, product);
  };
  constexpr int kStride = 4 * kLanes;
  for (i64 start = 0, rows = run.rows; start < rows; start += kStride) {
    if (start + kStride <= rows) {
      Ints passes{};
      UNROLL for (int at = 0; at < kStride; at += kLanes) passes |= scores_at(start + at, kLanes) > ranking.bar;
      if (!any(passes)) continue;
    }
    for (i64 at = start; at < min(rows, start + kStride); at += kLanes) {
      const Floats scores = scores_at(at, rows - at);
      for (i64 row = at; row < min(rows, at + kLanes); ++row) {
        if (!(scores[row - at] > ranking.bar) || (allowed && !allowed[row])) continue;
        const bool is_pruned = run.format.adaptive && load<std::uint16_t>(run.map + 2 * row) >> kPlaceBits == 0;
        if (!is_pruned) ranking.offer(scores[row - at], first + row);
      }
    }
  }
}

bool scan(const ScanCall& call) {
  const i64 queries = call.x.size / call.format.width, count = call.ids.size / queries / call.parts;
  // An adaptive table's run is a block of its map. Otherwise its length is no power of two, or all
  // the queries' scores would compete for the same lines of the cache.
  const i64 step = call.format.adaptive ? 1 << kPlaceBits : queries > kFewTokens ? 2016 : 8160;
  const i64 runs = ceil_div(call.rows, step);
  const auto rank = call.metric == Metric::dot      ? rank_run<Metric::dot>
                    : call.metric == Metric::cosine ? rank_run<Metric::cosine>
                                                    : rank_run<Metric::l2>;
#if defined(EMBPACK_AVX2)
  std::optional<PairTables> pairs;
  // At 4 bits, lookups gain only what a few queries spend on adding up each row's lanes.
  const bool gains = call.format.layouts[0].bits == 2 || (call.interleaved && queries <= 2);
  if (call.narrow && gains && suits_pairs(call.format)) pairs.emplace(call.format.layouts[0], call.x);
#endif
  const auto multiply = [&](const Table& run, [[maybe_unused]] i64 first, const Buffer& out) {
#if defined(EMBPACK_AVX2)
    if (pairs) return pairs->multiply(run, call.interleaved, first, out.as<float>()), true;
#endif
    const LinearCall product{run, call.x, {}, {out.as<u8>(), queries * run.rows, Type::f32}, 1, call.narrow};
    return selected_kernels().linear(&product, 1);
  };
  return parallel(call.parts, 1, call.parts, [&](i64 part, i64) {
    const Buffer products(4 * queries * min(step, call.rows), Buffer::uninitialized);
    const Buffer places(sizeof(Scored) * queries * 2 * count, Buffer::uninitialized);
    std::vector<Ranking> rankings;
    for (i64 query = 0; query < queries; ++query) rankings.emplace_back(places.as<Scored>() + query * 2 * count, count);
    for (i64 at = runs * part / call.parts; at < runs * (part + 1) / call.parts; ++at) {
      Format own = call.format;
      Table run(own, call.bytes);
      keep_rows(run, own, at * step, min(call.rows, (at + 1) * step));
      if (!multiply(run, at * step, products)) return false;
      for (i64 query = 0; query < queries; ++query)
        rank(call, run, query, products.as<float>() + query * run.rows, at * step, rankings[query]);
    }
    for (i64 query = 0; query < queries; ++query) {
      const Scored* const best = places.as<Scored>() + query * 2 * count;
      for (i64 at = 0, kept = rankings[query].kept(), to = (query * call.parts + part) * count; at < count; ++at) {
        store(call.scores.data + 4 * (to + at), at < kept ? best[at].score : -__builtin_inff());
        store<i64>(call.ids.data + 8 * (to + at), at < kept ? best[at].index : -1);
      }
    }
    return true;
  });
}
