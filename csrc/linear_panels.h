// Linear for many tokens: rows are unpacked into a small panel, one row to a lane, which every
// token then passes over. No sum crosses lanes, and the unpacking is paid once for all tokens.
#pragma once

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes, kTileTokens = 4;

class Panel {
 public:
  explicit Panel(const Table& table)
      : table_(table), layout_(table.format.layouts[0]), steps_(ceil_div(layout_.width, kStepCodes)),
        codes_(steps_ * kPanelRows * sizeof(Codes), Buffer::uninitialized),
        affines_(round_up(layout_.groups, kLanes) * kPanelVectors * sizeof(Affine), Buffer::uninitialized) {
    for (int tier = 0; tier < (table.format.adaptive ? kTiers : 1); ++tier)
      unpackers_[tier] = Unpacker(table.format.layouts[tier].bits);
  }

  // Takes kPanelRows rows from `first` on, repeating the table's last. False if its map is damaged.
  bool fill(i64 first) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const u8* rows[kLanes];
      u8 tiers[kLanes] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        const i64 row = min(first + vector * kLanes + lane, table_.rows - 1);
        if (!table_.format.adaptive)
          rows[lane] = table_.row(0, row);
        else if (!locate_adaptive(table_, row, rows[lane], tiers[lane]))
          return false;
        stored_[vector][lane] = tiers[lane] != 0;
      }
      fill_codes(vector, rows, tiers);
      fill_affines(vector, rows, tiers);
    }
    return true;
  }

  // `words` holds each token's first words, then its second ones.
  void multiply(const LinearCall& call, const Activations& x, const int* words, i64 first_token,
                i64 tokens, i64 first_row) const {
    const i64 token_words = x.columns / 2;
    const Codes* codes = codes_.as<Codes>();
    const Affine* affine = affines_.as<Affine>();
    const int* word = words + first_token * token_words;
    Floats results[kTileTokens][kPanelVectors] = {};
    const int quads = ceil_div(layout_.width, 4), group_quads = ceil_div(layout_.group, 4);
    for (int group = 0, quad = 0; quad < quads; ++group, affine += kPanelVectors) {
      for (const int group_end = min(quads, quad + group_quads); quad < group_end;) {
        Sum sums[kTileTokens][kPanelVectors];
        const int flush = min(group_end, quad + kMostSteps);
        do {
          UNROLL for (int t = 0; t < kTileTokens; ++t) {
            const Ints first = Ints{} + word[t * token_words];
            const Ints second = Ints{} + word[t * token_words + token_words / 2];
            UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[t][v].add(codes[v], first, second);
          }
          ++word, codes += kPanelVectors;
        } while (++quad < flush);
        UNROLL for (int t = 0; t < kTileTokens; ++t)
          UNROLL for (int v = 0; v < kPanelVectors; ++v)
            results[t][v] = fma(sums[t][v].total(), affine[v].scale, results[t][v]);
      }
      UNROLL for (int t = 0; t < kTileTokens; ++t)
        UNROLL for (int v = 0; v < kPanelVectors; ++v)
          results[t][v] = fma(splat(x.group_sums(first_token + t)[group]), affine[v].offset, results[t][v]);
    }
    UNROLL for (int t = 0; t < kTileTokens; ++t)
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const i64 token = first_token + t, row = first_row + v * kLanes;
        if (token >= tokens || row >= table_.rows) continue;
        const Floats scaled = fma(results[t][v], splat(x.step(token)), stored_[v] * x.shift(token));
        write_results(call, token, row, scaled, table_.rows - row);
      }
  }

 private:
  INLINE void fill_codes(int vector, const u8* const* rows, const u8* tiers) {
    for (int step = 0; step < steps_; ++step) {
      Floats parts[Codes::kParts][kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const Layout& layout = table_.format.layouts[tiers[lane]];
        const u8* from = rows[lane] + step * (kStepCodes / 8) * layout.bits;
        prefetch(from, kPanelRows * layout.row_bytes);
        const Codes codes = unpackers_[tiers[lane]](from);
        for (int part = 0; part < Codes::kParts; ++part) parts[part][lane] = (Floats)codes.part[part];
      }
      Codes* const out = codes_.as<Codes>() + step * kPanelRows + vector;
      UNROLL for (int part = 0; part < Codes::kParts; ++part) {
        transpose(parts[part]);
        UNROLL for (int quad = 0; quad < kLanes; ++quad)
          out[quad * kPanelVectors].part[part] = (Ints)parts[part][quad];
      }
    }
  }

  INLINE void fill_affines(int vector, const u8* const* rows, const u8* tiers) {
    for (int first = 0; first < layout_.groups; first += kLanes) {
      Floats scales[kLanes], offsets[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const Affine affine = load_affine(table_.format.layouts[tiers[lane]], rows[lane], first);
        scales[lane] = affine.scale, offsets[lane] = affine.offset;
      }
      transpose(scales);
      transpose(offsets);
      Affine* const out = affines_.as<Affine>() + first * kPanelVectors + vector;
      UNROLL for (int group = 0; group < kLanes; ++group)
        out[group * kPanelVectors] = {scales[group], offsets[group]};
    }
  }

  const Table& table_;
  const Layout layout_;  // its width and groups are those of every tier
  const int steps_;
  Buffer codes_, affines_;        // [four columns][vector] and [group][vector]
  Floats stored_[kPanelVectors];  // 1 for an adaptive row that has the mean, 0 for one of zeros
  Unpacker unpackers_[kTiers];
};

bool linear_panels(const LinearCall& call, i64 tokens) {
  const Table& table = call.table;
  const i64 width = table.format.width, padded = round_up(tokens, kTileTokens);
  const Activations x(table, padded);
  const Buffer words(2 * padded * x.columns);
  parallel(tokens, 1 + 16384 / width, call.threads, [&](i64 begin, i64 end) {
    const Row scratch(x.columns);
    for (i64 token = begin; token < end; ++token) {
      x.round(token, call.x.data + 4 * token * width, scratch);
      u8* const out = words.as<u8>() + 2 * token * x.columns;
      split(x.values(token), x.columns, out, out + x.columns);
    }
    return true;
  });
  const i64 grain = round_up(grain_for(table.rows, call.threads, 1, 2048), kPanelRows);
  return parallel(table.rows, grain, call.threads, [&](i64 begin, i64 end) {
    Panel panel(table);
    for (i64 row = begin; row < end; row += kPanelRows) {
      if (!panel.fill(row)) return false;
      for (i64 token = 0; token < tokens; token += kTileTokens)
        panel.multiply(call, x, words.as<int>(), token, tokens, row);
    }
    return true;
  });
}

bool linear(const LinearCall& call) {
  const i64 tokens = call.x.size / call.table.format.width;
  if (tokens > kFewTokens) return linear_panels(call, tokens);
  return (call.table.format.adaptive ? linear_adaptive_rows : linear_packed_rows)(call, tokens);
}
