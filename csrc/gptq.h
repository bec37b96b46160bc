// GPTQ's inner loop, in the LDL form: rounds rows to a grid, to a codebook, or along the best path
// of the trellis.
//
// Each SIMD lane is a row. The target ("aim") of column j is its value plus lower[j][i] times the
// rounding error of each column i < j, where `lower` is the Hessian's LDL factor. In the Viterbi
// search each surviving path keeps its own errors for its last kDepth columns. Older columns are
// "settled": fixed along the best path, and shared by all paths.
#pragma once

constexpr int kStates = 8;  // a path's last three steps, the newest lowest
constexpr int kDepth = 27, kRing = 32;
constexpr int kAimBlock = 8;  // columns that share the loads of the settled errors
static_assert(kAimBlock == kVectorColumns);

// For each last step of the path and each half unit: the nearest level in the two quarters that are
// open. A quarter's 16 bits are the level plus kLevelZero, and then the code's low bits.
struct NearestLevels {
  explicit NearestLevels(int bits) {
    for (int quarter = 0; quarter < 4; ++quarter)
      for (int cell = 0, at = quarter; cell < kCells; ++cell) {
        while (at + 4 < 2 << bits && trellis_level(bits, at) + trellis_level(bits, at + 4) <= cell - kCells / 2)
          at += 4;
        cells[quarter & 1][cell] |= (trellis_level(bits, at) + kLevelZero + at / 4 * 256) << quarter / 2 * 16;
      }
  }

  INLINE Ints operator()(Floats aim, Ints last_step) const {
    const Floats cell = min(max(aim * 2 + kCells / 2, Floats{}), splat(kCells - 1));
    const Ints at = __builtin_convertvector(cell, Ints) + last_step * kCells;
    Ints found;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) found[lane] = load<int>((const u8*)cells + 4 * at[lane]);
    return found;
  }
  static INLINE Floats level(Ints found) { return to_floats((found & 255) - kLevelZero); }

  static constexpr int kCells = 512;
  int cells[2][kCells] = {};
};

class FeedbackRounder {
 public:
  explicit FeedbackRounder(const FeedbackCall& call)
      : call_(call), layout_(call.layout), width_(layout_.width), lag_(layout_.trellis ? kDepth : 0),
        lower_(call.lower.data), costs_(call.costs.data), nearest_(layout_.trellis ? layout_.bits : 1),
        memory_(4 * round_up(width_, 16) * sizeof(Floats)), values_(memory_.as<Floats>()),
        aims_(values_ + round_up(width_, 16)), errors_(aims_ + round_up(width_, 16)),
        codes_(errors_ + round_up(width_, 16)) {
    for (int k = 0; k < call.levels.size; ++k) levels_[k] = load<float>(call.levels.data + 4 * k);
    for (int k = 1; k < call.levels.size; ++k) middles_[k] = (levels_[k - 1] + levels_[k]) / 2;
    for (int entry = 0; call.codebook && entry < entries(); ++entry)
      for (int half = 0, size = call.vector / 2; half < 2; ++half) {
        int combination = 0;
        for (int c = size - 1; c >= 0; --c) combination = combination * call.levels.size + magnitude(entry, half * size + c);
        halves_[entry][half] = combination;
      }
  }

  // Up to kLanes rows, from `first`.
  void round(i64 first, int count) {
    u8 *const rows = call_.values.data + 4 * first * width_, *const codes = call_.codes.data + first * width_;
    for (int column = 0; column < width_; column += kLanes) {
      for (int r = 0; r < kLanes; ++r)
        values_[column + r] = load_floats(rows + 4 * (i64{min(r, count - 1)} * width_ + column), width_ - column);
      transpose(values_ + column);
    }
    if (layout_.trellis) {
      search();
    } else if (call_.scales) {
      round_on_best(first, count);
    } else {
      round_on(splat(1), Floats{});
    }
    for (int column = 0; column < width_; column += kLanes) {
      transpose(aims_ + column);
      transpose(codes_ + column);
      for (int r = 0, columns = min(kLanes, width_ - column); r < count; ++r) {
        const i64 at = i64{r} * width_ + column;
        write({rows, 0, Type::f32}, at, aims_[column + r], columns);
        for (int c = 0; c < columns; ++c) codes[at + c] = ((Ints)codes_[column + r])[c];
      }
    }
  }

 private:
  INLINE float lower(int to, int from) const { return load<float>(lower_ + 4 * (i64{to} * width_ + from)); }
  INLINE float cost(int column) const { return costs_ ? load<float>(costs_ + 4 * column) : 1; }
  INLINE int entries() const { return call_.codebook.size / call_.vector; }
  INLINE int magnitude(int entry, int column) const {
    return min<int>(call_.codebook.data[entry * call_.vector + column], call_.levels.size - 1);
  }

  NOINLINE void start_block(int first) {
    Floats aims[kAimBlock];
    UNROLL for (int b = 0; b < kAimBlock; ++b) aims[b] = values_[first + b];
    for (int from = 0; lower_ && from < first - lag_; ++from)
      UNROLL for (int b = 0; b < kAimBlock; ++b) aims[b] += errors_[from] * lower(min(first + b, width_ - 1), from);
    UNROLL for (int b = 0; b < kAimBlock; ++b) aims_[first + b] = aims[b];
  }

  // The column's target, with the error feedback of the first `settled` columns.
  INLINE Floats aim(int column, int settled) const {
    Floats sum = aims_[column];
    for (int from = max(column / kAimBlock * kAimBlock - lag_, 0); lower_ && from < settled; ++from)
      sum += errors_[from] * lower(column, from);
    return sum;
  }

  // The rounded value takes the place of the column's target.
  INLINE void settle(int column, Floats rounded, Ints code) {
    errors_[column] = values_[column] - rounded;
    aims_[column] = rounded, codes_[column] = (Floats)code;
  }

  void round_on_best(i64 first, int count) {
    const i64 rows = call_.best.size;
    Floats least{}, best_scale{}, best_offset{};
    Ints best{};
    for (int k = 0; k < call_.scales.size / rows; ++k) {
      const Floats scale = load_floats(call_.scales.data + 4 * (k * rows + first), count);
      const Floats offset = load_floats(call_.offsets.data + 4 * (k * rows + first), count);
      const Floats loss = round_on(scale, offset);
      const Ints better = k ? loss < least : Ints{} - 1;
      least = better ? loss : least, best = better ? Ints{} + k : best;
      best_scale = better ? scale : best_scale, best_offset = better ? offset : best_offset;
    }
    round_on(best_scale, best_offset);
    for (int r = 0; r < count; ++r) call_.best.data[first + r] = best[r];
  }

  // Returns each row's loss: the squared distances from the targets, weighted by the LDL pivots.
  INLINE Floats round_on(Floats scale, Floats offset) {
    if (call_.codebook) return round_to_codebook(scale);
    return call_.levels ? round_to_grid<true>(scale, offset) : round_to_grid<false>(scale, offset);
  }

  template <bool Uneven>
  NOINLINE Floats round_to_grid(Floats scale, Floats offset) {
    const Floats inverse = GroupFitter::reciprocal(scale);
    Floats loss{};
    for (int column = 0; column < width_; ++column) {
      if (column % kAimBlock == 0) start_block(column);
      const Floats wanted = aim(column, column), position = (wanted - offset) * inverse;
      Floats level;
      Ints code{};
      if constexpr (Uneven) {
        level = splat(levels_[0]);
        for (int k = 1; k < 1 << layout_.bits; ++k) {
          const Ints above = position > middles_[k];  // -1 where true
          level = above ? splat(levels_[k]) : level, code -= above;
        }
      } else {
        const Floats even = nearest(min(max(position + layout_.zero, Floats{}), splat(2 * layout_.zero)));
        level = even - layout_.zero, code = __builtin_convertvector(even, Ints);
      }
      const Floats rounded = level * scale + offset;
      loss += (wanted - rounded) * (wanted - rounded) * cost(column);
      settle(column, rounded, code);
    }
    return loss;
  }

  // The columns of a block are rounded together, so no error passes between them.
  NOINLINE Floats round_to_codebook(Floats scale) {
    const Floats inverse = GroupFitter::reciprocal(scale);
    Floats loss{};
    for (int first = 0; first < width_; first += kVectorColumns) {
      start_block(first);
      Floats sizes[kVectorColumns], cheapest = splat(__builtin_inff());
      Ints negative[kVectorColumns], odd{}, flipped{};
      for (int c = 0; c < kVectorColumns; ++c) {
        const Floats position = aims_[first + c] * inverse;
        sizes[c] = abs(position), negative[c] = position < 0, odd ^= negative[c];
        const Floats price = sizes[c] * cost(first + c);
        flipped = price < cheapest ? Ints{} + c : flipped, cheapest = min(price, cheapest);
      }
      for (int c = 0; call_.even_signs && c < kVectorColumns; ++c) {
        const Ints flips = odd & (flipped == c);
        negative[c] ^= flips, sizes[c] = flips ? -sizes[c] : sizes[c];
      }
      for (int start = 0; start < kVectorColumns; start += call_.vector) {
        const Ints entry = nearest_entry(sizes + start, first + start);
        for (int c = start; c < start + call_.vector; ++c) {
          Floats level;
          Ints code;
          for (int lane = 0; lane < kLanes; ++lane) level[lane] = levels_[code[lane] = magnitude(entry[lane], c - start)];
          const Floats rounded = (negative[c] ? -level : level) * scale, miss = aims_[first + c] - rounded;
          loss += miss * miss * cost(first + c);
          settle(first + c, rounded, code | (negative[c] & kVectorColumns));
        }
      }
    }
    return loss;
  }

  // An entry's loss is the sum of its halves', and there are far fewer halves than entries.
  Ints nearest_entry(const Floats* sizes, int column) const {
    Floats losses[2][kMostHalves];
    for (int half = 0; half < 2; ++half) {
      losses[half][0] = Floats{};
      for (int c = 0, known = 1; c < call_.vector / 2; ++c, ++sizes, ++column, known *= call_.levels.size)
        for (int k = call_.levels.size - 1; k >= 0; --k) {
          const Floats miss = *sizes - levels_[k], own = miss * miss * cost(column);
          for (int i = 0; i < known; ++i) losses[half][k * known + i] = losses[half][i] + own;
        }
    }
    // The entry rides in its loss's lowest bits. Floats that are not negative order as integers.
    Ints best = Ints{} + INT32_MAX, number{};
    for (int entry = 0, count = entries(); entry < count; ++entry, number += 1) {
      const Floats loss = losses[0][halves_[entry][0]] + losses[1][halves_[entry][1]];
      best = min(best, ((Ints)loss & -kMostEntries) | number);
    }
    return best & (kMostEntries - 1);
  }

  // `steps` holds the column's own step in its lowest bit, and the earlier ones above.
  INLINE void settle_step(int column, Words steps) {
    const Words other = (steps ^ steps >> 2 ^ steps >> 3) & 1;
    const Ints found = nearest_(aim(column, column), (Ints)(steps >> 1 & 1)) >> (Ints)other * 16;
    settle(column, NearestLevels::level(found), (found >> 8 & 255) | (Ints)(steps & 1) << (layout_.bits - 1));
  }

  NOINLINE void search() {
    const Floats dead = splat(__builtin_inff());
    Floats costs[kStates], owed[kStates] = {}, recent[kRing][kStates];
    Words paths[kStates] = {}, best{};
    for (int state = 0; state < kStates; ++state) costs[state] = state ? dead : Floats{};
    int settled = 0;
    for (int column = 0; column < width_; ++column) {
      if (column % kAimBlock == 0) start_block(column);
      const Floats shared = aim(column, settled);
      const float price = cost(column);
      // A branch is a state and then a step. It leads to the state that is its low three bits.
      Floats levels[2 * kStates], totals[2 * kStates];
      Ints found[kStates];
      UNROLL for (int state = 0; state < kStates; ++state) {
        const Floats wanted = shared + owed[state];
        found[state] = lower_ || state < 2 ? nearest_(wanted, Ints{} + state % 2) : found[state % 2];
        UNROLL for (int branch = 2 * state; branch < 2 * state + 2; ++branch) {
          levels[branch] = NearestLevels::level(found[state] >> (branch ^ branch >> 2 ^ branch >> 3) % 2 * 16);
          const Floats miss = wanted - levels[branch];
          totals[branch] = costs[state] + miss * miss * price;
        }
      }
      Ints upper[kStates];
      Words grown[kStates];
      Floats least = dead, errors[kStates];
      UNROLL for (int state = 0; state < kStates; ++state) {
        upper[state] = totals[state + kStates] < totals[state];
        costs[state] = upper[state] ? totals[state + kStates] : totals[state];
        errors[state] = values_[column] - (upper[state] ? levels[state + kStates] : levels[state]);
        grown[state] = (upper[state] ? paths[state / 2 + kStates / 2] : paths[state / 2]) * 2 + state % 2;
        best = costs[state] < least ? grown[state] : best;
        least = min(costs[state], least);
      }
      if (column >= kDepth) settle_step(settled++, best >> kDepth);
      UNROLL for (int state = 0; state < kStates; ++state) {
        paths[state] = grown[state];
        costs[state] = (paths[state] ^ best) >> kDepth == 0 ? costs[state] - least : dead;
      }
      if (!lower_ || column + 1 == width_) continue;
      UNROLL for (int state = 0; state < kStates; ++state) {
        recent[column % kRing][state] = errors[state];
        owed[state] = errors[state] * lower(column + 1, column);
      }
      for (int from = settled; from < column; ++from) {
        Floats* const of = recent[unsigned(from) % kRing];
        const float share = lower(column + 1, from);
        Floats kept[kStates];
        UNROLL for (int state = 0; state < kStates; ++state)
          kept[state] = upper[state] ? of[state / 2 + kStates / 2] : of[state / 2];
        UNROLL for (int state = 0; state < kStates; ++state) of[state] = kept[state], owed[state] += kept[state] * share;
      }
    }
    for (; settled < width_; ++settled) settle_step(settled, best >> (width_ - 1 - settled));
  }

  const FeedbackCall& call_;
  const Layout layout_;
  const int width_, lag_;
  const u8 *const lower_, *const costs_;
  float levels_[256], middles_[256];
  u8 halves_[kMostEntries][2];  // each half's magnitudes, as the digits of one number
  const NearestLevels nearest_;
  const Buffer memory_;
  Floats *const values_, *const aims_, *const errors_, *const codes_;
};

void round_with_feedback(const FeedbackCall& call) {
  const i64 width = call.layout.width, rows = call.codes.size / width;
  const i64 grain = round_up(grain_for(rows, call.threads, 1, 256), kLanes);
  parallel(rows, grain, call.threads, [&](i64 begin, i64 end) {
    FeedbackRounder rounder(call);
    for (i64 row = begin; row < end; row += kLanes) rounder.round(row, min<i64>(kLanes, end - row));
    return true;
  });
}
